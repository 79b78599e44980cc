#include "call.h"

#include "ops/backends.h"
#include "ops/overlap.h"

#include <algorithm>
#include <string>

namespace sparsemla::python {
namespace {

constexpr size_t kUsualReferences = 32;

constexpr const char* kNotUnderJax = "is given, but must be None with JAX arrays, whose memory XLA manages";

nb::handle workspace_measured;

Backend to_backend(const Argument& argument) {
  static const auto options = [] {
    std::vector<std::pair<std::string_view, Backend>> all;
    for (const ops::BackendSpec& spec : ops::known_backends()) all.emplace(all.begin(), spec.name, spec.backend);
    all.emplace(all.begin(), "auto", Backend::kAuto);
    return all;
  }();
  return argument.choice<Backend>(options);
}

bool suits(const View& view, const Needs& needs) {
  return !view.lazy && view.rows_aligned(needs.alignment) && (!needs.contiguous || view.contiguous());
}

std::string attribute_text(const Argument& argument, const char* attribute) {
  return nb::str(nb::handle(nb::getattr(argument.value, attribute))).c_str();
}

View view_dense(const Argument& argument, const Framework& framework) {
  try {
    return framework.view(argument.value);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    const std::string reason = nb::str(error.value()).c_str();
    argument.raise_type_error("must be a dense tensor with storage: " + reason.substr(0, reason.find('\n')));
  }
}

}  // namespace

void define_workspace_measured(nb::module_& module) {
  workspace_measured = PyErr_NewException("sparsemla._native.WorkspaceMeasured", nullptr, nullptr);
  module.attr("WorkspaceMeasured") = workspace_measured;
}

void Call::raise_measured(const ops::DryRun& found) {
  const std::string_view backend = backend_name(found.backend);
  const nb::tuple answer = nb::make_tuple(found.workspace_bytes, nb::str(backend.data(), backend.size()));
  PyErr_SetObject(workspace_measured.ptr(), answer.ptr());
  throw nb::python_error();
}

void raise_wrong_dtype(const Argument& argument, const char* expected) {
  argument.raise_type_error("has type " + attribute_text(argument, "dtype") + ", but must be " + expected);
}

Call::Call(const char* operation, nb::handle backend, nb::handle workspace)
    : operation_(operation), backend_(to_backend(arg(backend, "backend"))), workspace_(workspace) {}

Argument Call::member(const Argument& owner, nb::object value, const char* name) {
  alive_.reserve(kUsualReferences);
  return {alive_.emplace_back(std::move(value)), operation_, name, owner.name};
}

void Call::adopt(const Framework& framework, const Argument& first) {
  framework_ = &framework;
  first_ = first;
  if (!framework.is_traced() || !may_trace_) return;
  if (!workspace_.is_none() && !only_measures()) arg(workspace_, "workspace").raise_type_error(kNotUnderJax);
  device_ = trace_.emplace(framework, backend_).device();
}

const View& Call::add(const Argument& argument, Role role) {
  const Framework* framework = Framework::of(argument.value);
  if (framework == nullptr) argument.raise_wrong_class("a PyTorch tensor, a NumPy array or a JAX array");
  const bool is_first = framework_ == nullptr;
  if (is_first) adopt(*framework, argument);
  if (!framework->same_as(*framework_)) {
    argument.raise_type_error(std::string("is a ") + framework->kind() + ", but " + first_.name + " is a " +
                              framework_->kind());
  }
  if (framework->intercepts() && may_trace_ && !only_measures()) throw Intercepted(framework);
  const Operand& operand = operands_.add(argument, role, [&] {
    return trace_ ? trace_->add_operand(argument.value) : view_memory(argument, *framework, is_first);
  });
  if (operand.written()) {
    if (!operand.view.writable) argument.raise_value_error("is read-only, but the call writes to it");
    if (operand.view.repeats_elements()) argument.raise_value_error("has a stride of 0, but the call writes to it");
    if (trace_) trace_->update_last_operand();
  }
  return operand.view;
}

View Call::view_memory(const Argument& argument, const Framework& framework, bool is_first) {
  View view = view_dense(argument, framework);
  if (!view.on_known_device) {
    argument.raise_value_error("is on " + attribute_text(argument, "device") + ", but must be on cpu or cuda");
  }
  if (const Autograd* autograd = framework.autograd()) autograd->read_flags(argument.value, view);
  if (view.lazy && !view.writable) view.tensor.data = nullptr;  // A zero tensor, whose slices have offsets from null.
  if (view.tensor.data == nullptr && !view.lazy && view.elements() > 0) argument.raise_value_error("has no storage");
  if (is_first) device_ = view.tensor.device;
  return view;
}

Tensor Call::plan_copy(const ElementType& type) {
  has_copies_ = true;
  operands_.last().copy_type = &type;
  return operands_.placeholder(type.dtype.value_or(DType::kUInt8));
}

Tensor Call::input(const Argument& argument, const Needs& needs) {
  const View& found = add(argument, Role::kInput);
  if (!found.has_dtype()) raise_wrong_dtype(argument, needs.types);
  return suits(found, needs) ? found.tensor : plan_copy(*found.type);
}

Tensor Call::optional_input(const Argument& argument, const Needs& needs) {
  return argument.is_none() ? Tensor{} : input(argument, needs);
}

Tensor Call::indices(const Argument& argument, bool contiguous) {
  return as_int32(argument, add(argument, Role::kInput), contiguous);
}

Tensor Call::optional_wide_indices(const Argument& argument) {
  if (argument.is_none()) return {};
  const View& found = add(argument, Role::kInput);
  return found.is("int64") && suits(found, kInt32) ? found.tensor : as_int32(argument, found, /*contiguous=*/false);
}

Tensor Call::as_int32(const Argument& argument, const View& view, bool contiguous) {
  if (view.type != nullptr && view.type->dtype == DType::kInt32) {
    return suits(view, {.contiguous = contiguous}) ? view.tensor : plan_copy(*view.type);
  }
  if (!view.is("int64") && !view.is("uint32")) raise_wrong_dtype(argument, "int32, int64 or uint32");
  operands_.last().saturate = true;
  return plan_copy(element_type(DType::kInt32));
}

Tensor Call::optional_indices(const Argument& argument, bool contiguous) {
  return argument.is_none() ? Tensor{} : indices(argument, contiguous);
}

Tensor Call::contiguous_as(const View& view, DType dtype) {
  return view.type->dtype == dtype && suits(view, {.contiguous = true}) ? view.tensor : plan_copy(element_type(dtype));
}

Seed Call::random_seed() {
  if (!only_measures()) {
    if (trace_) arg(Py_None, "seed").raise_value_error("is None, but JAX has no generator: pass jax.random.bits(key)");
    draws_seed_ = true;
  }
  return {.value = 0};  // It stands in during the checks.
}

Tensor Call::written(const Argument& argument, const Needs& needs, Role role) {
  const View& found = add(argument, role);
  if (!found.has_dtype()) raise_wrong_dtype(argument, needs.types);
  return suits(found, needs) ? found.tensor : plan_copy(*found.type);
}

void Call::expect_outputs(nb::handle out, int count, bool spare) {
  if (trace_ && !out.is_none()) arg(out, "out").raise_type_error(kNotUnderJax);
  if (out.is_none() || count == 1) {
    results_.assign(count, nb::borrow(out));
    return;
  }
  const Argument argument = arg(out, "out");
  if (!PyTuple_Check(out.ptr()) && !PyList_Check(out.ptr())) argument.raise_wrong_class("a tuple of tensors");
  results_.reserve(count + 1);
  for (const nb::handle item : out) results_.push_back(nb::borrow(item));
  if (spare && std::ssize(results_) == count + 1 && results_.back().is_none()) results_.pop_back();
  if (std::ssize(results_) != count) {
    argument.raise_value_error("has " + std::to_string(nb::len(out)) + " entries, but the call returns " +
                               std::to_string(count) + " tensors");
  }
}

Tensor Call::output(const char* name, Shape shape, DType dtype, const Needs& needs) {
  const size_t index = next_result_++;
  const Argument argument{results_[index], operation_, name, results_.size() > 1 ? "out" : nullptr};
  if (!argument.is_none()) return written(argument, needs, Role::kGivenResult);
  Operand& operand =
      operands_.add(argument, Role::kNewResult, [&] { return View{.tensor = {.dtype = dtype, .device = device_}}; });
  operand.view.set_layout(shape, /*strides=*/shape);  // Any will do, as a placeholder has its own.
  operand.result_index = index;
  return operands_.placeholder(dtype);
}

void Call::allow_in_place() {
  Operand& input = operands_.all().front();
  const View& result = operands_.last().view;
  input.is_also_result =
      input.view.strides_known && result.strides_known && ops::same_elements(input.view.tensor, result.tensor);
}

Status Call::check_own_backend() const {
  const Status status = check_backend(backend_, device_);
  return status.ok() ? status : Status(status.code(), std::string(operation_) + ": " + status.message());
}

// What the C++ API cannot check, or would check too late.
void Call::check_memory() {
  if (!workspace_.is_none()) add_workspace();
  operands_.refuse_lazy();
  const Autograd* autograd = framework_->autograd();
  followed_by_autograd_ = autograd != nullptr && autograd->follows(operands_.all());
  if (has_copies_ || followed_by_autograd_) operands_.refuse_overlap();
}

void Call::add_workspace() {
  const Argument argument = arg(workspace_, "workspace");
  const View& given = add(argument, Role::kWorkspace);
  if (!given.is("uint8")) raise_wrong_dtype(argument, "uint8");
  if (!given.contiguous()) argument.raise_value_error("has gaps, but must be contiguous");
  if (given.tensor.device != device_) {
    argument.raise_value_error("is on " + attribute_text(argument, "device") + ", but " + first_.name + " is on " +
                               attribute_text(first_, "device"));
  }
}

Allocator& Call::allocator() {
  return allocator_ ? *allocator_ : allocator_.emplace(*framework_, first_.value, device_);
}

View Call::view_made(nb::handle tensor) {
  if (trace_) return trace_->add_operand(tensor);
  const Argument argument = arg(tensor, "a new tensor");
  const Framework* framework = Framework::of(tensor);
  if (framework == nullptr) argument.raise_wrong_class(framework_->kind());
  View view = view_dense(argument, *framework);
  if (view.tensor.data == nullptr && view.elements() > 0) argument.raise_value_error("has no storage");
  return view;
}

void Call::make_tensors() {
  for (Operand& operand : operands_.all()) {
    const nb::handle given = operand.argument.value;
    if (operand.copy_type != nullptr) {
      operand.made =
          operand.saturate ? framework_->saturate_to_int32(given) : framework_->copy(given, *operand.copy_type);
    } else if (operand.role != Role::kNewResult) {
      continue;
    } else if (trace_) {
      operand.address = trace_->add_result(operand.view.shape(), operand.view.tensor.dtype);
      continue;
    } else {
      operand.made = results_[operand.result_index] =
          allocator().empty(operand.view.shape(), operand.view.tensor.dtype);
    }
    operand.address = view_made(operand.made).tensor.data;
  }
}

Seed Call::draw_seed() {
  const nb::handle seed = alive_.emplace_back(framework_->random_seed(first_.value));
  if (PyLong_Check(seed.ptr())) return {arg(seed, "seed").bits()};
  return {.value = 0, .values = view_made(seed).tensor};
}

Execution Call::prepare(size_t workspace_bytes) {
  // Ahead of the work, since autograd may refuse a write.
  if (followed_by_autograd_) framework_->autograd()->refuse_gradients(operation_, operands_.all());
  Execution execution{.backend = backend_, .stream = framework_->current_stream(device_)};
  if (!workspace_.is_none()) {
    execution.workspace = operands_.last().view.tensor.data;
    execution.workspace_bytes = operands_.last().view.elements();
  } else if (workspace_bytes > 0) {
    execution.workspace = allocator().scratch(workspace_bytes, execution.stream);
    execution.workspace_bytes = workspace_bytes;
  }
  return execution;
}

bool Call::updates_in_place() {
  return std::ranges::any_of(
      operands_.all(), [](const Operand& operand) { return operand.role == Role::kUpdated || operand.is_also_result; });
}

void Call::advance_versions() {
  if (const Autograd* autograd = framework_->autograd()) autograd->advance_versions(operands_.all());
}

nb::object Call::finish() {
  for (const Operand& operand : operands_.all()) {
    if (operand.written() && operand.copy_type != nullptr) framework_->assign(operand.argument.value, operand.made);
  }
  advance_versions();
  if (results_.empty()) return nb::none();
  if (results_.size() == 1) return results_[0];
  const auto all = nb::steal<nb::tuple>(take_result(PyTuple_New(std::ssize(results_))).release());
  for (Py_ssize_t i = 0; i < std::ssize(results_); ++i) PyTuple_SetItem(all.ptr(), i, results_[i].release().ptr());
  return wrap_ != nullptr ? wrap_(all) : nb::object(all);
}

nb::object Call::finish_traced(nb::object arrays) {
  if (results_.empty()) return arrays;
  for (size_t index = 0; index < results_.size(); ++index) results_[index] = arrays[index];
  return finish();
}

}  // namespace sparsemla::python
