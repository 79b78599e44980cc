#include "call.h"

#include <string>

namespace sparsemla::python {
namespace {

constexpr size_t kUsualReferences = 32;

constexpr const char* kNotUnderJax = "is given, but must be None with JAX arrays, whose memory XLA manages";

nb::handle workspace_measured;
alignas(kVectorBytes) std::byte nowhere;

Backend to_backend(const Argument& argument) {
  using enum Backend;
  return argument.choice<Backend>(
      {{"auto", kAuto}, {"reference", kReference}, {"cpu", kCpu}, {"sm80", kSm80}, {"sm90", kSm90}});
}

bool suits(const View& view, const Needs& needs) {
  return view.rows_aligned(needs.alignment) && (!needs.contiguous || view.contiguous());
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

// Stands for an output while only its shape matters.
Tensor placeholder(void* address, Shape shape, DType dtype, Device device) {
  View view{.tensor = {.data = address, .dtype = dtype, .device = device}};
  view.set_layout(shape, packed_strides(shape));
  return view.tensor;
}

}  // namespace

void define_workspace_measured(nb::module_& module) {
  workspace_measured = PyErr_NewException("sparsemla._native.WorkspaceMeasured", nullptr, nullptr);
  module.attr("WorkspaceMeasured") = workspace_measured;
}

void Call::raise_measured(size_t bytes) {
  PyErr_SetObject(workspace_measured.ptr(), nb::int_(bytes).ptr());
  throw nb::python_error();
}

void raise_wrong_dtype(const Argument& argument, const char* expected) {
  argument.raise_type_error("has type " + attribute_text(argument, "dtype") + ", but must be " + expected);
}

Call::Call(const char* operation, nb::handle backend, nb::handle workspace)
    : operation_(operation), backend_(to_backend(arg(backend, "backend"))), workspace_(workspace) {
  alive_.reserve(kUsualReferences);
}

Argument Call::member(const Argument& owner, nb::object value, const char* name) {
  return {alive_.emplace_back(std::move(value)), operation_, name, owner.name};
}

void Call::adopt(const Framework& framework, const Argument& first) {
  framework_ = &framework;
  first_ = first;
  if (!framework.is_traced() || !may_trace_) return;
  if (!workspace_.is_none() && !only_measures()) arg(workspace_, "workspace").raise_type_error(kNotUnderJax);
  device_ = trace_.emplace(framework, backend_).device();
}

View Call::view(const Argument& argument) {
  const Framework* framework = Framework::of(argument.value);
  if (framework == nullptr) argument.raise_wrong_class("a PyTorch tensor, a NumPy array or a JAX array");
  const bool is_first = framework_ == nullptr;
  if (is_first) adopt(*framework, argument);
  if (!framework->same_as(*framework_)) {
    argument.raise_type_error(std::string("is a ") + framework->kind() + ", but " + first_.name + " is a " +
                              framework_->kind());
  }
  return trace_ ? trace_->add_operand(argument.value) : view_memory(argument, *framework, is_first);
}

View Call::view_memory(const Argument& argument, const Framework& framework, bool is_first) {
  View view = view_dense(argument, framework);
  if (!view.on_known_device) {
    argument.raise_value_error("is on " + attribute_text(argument, "device") + ", but must be on cpu or cuda");
  }
  if (view.tensor.data == nullptr && view.elements() > 0) argument.raise_value_error("has no storage");
  if (is_first) device_ = view.tensor.device;
  return view;
}

View Call::view_to_write(const Argument& argument) {
  const View found = view(argument);
  if (!found.writable) argument.raise_value_error("is read-only, but the call writes to it");
  if (found.repeats_elements()) argument.raise_value_error("has a stride of 0, but the call writes to it");
  if (trace_) trace_->update_last_operand();
  return found;
}

Allocator& Call::allocator() {
  return allocator_ ? *allocator_ : allocator_.emplace(*framework_, first_.value, device_);
}

Tensor Call::keep(nb::object tensor) {
  alive_.push_back(std::move(tensor));
  return view(arg(alive_.back(), "a copy")).tensor;
}

Tensor Call::input(const Argument& argument, const Needs& needs) {
  const View found = view(argument);
  if (!found.has_dtype()) raise_wrong_dtype(argument, needs.types);
  return suits(found, needs) ? found.tensor : keep(framework_->copy(argument.value, *found.type));
}

Tensor Call::optional_input(const Argument& argument, const Needs& needs) {
  return argument.is_none() ? Tensor{} : input(argument, needs);
}

Tensor Call::indices(const Argument& argument, bool contiguous) {
  const View found = view(argument);
  if (found.type != nullptr && found.type->dtype == DType::kInt32) {
    if (suits(found, {.contiguous = contiguous})) return found.tensor;
    return keep(framework_->copy(argument.value, *found.type));
  }
  if (!found.is("int64") && !found.is("uint32")) raise_wrong_dtype(argument, "int32, int64 or uint32");
  return keep(framework_->saturate_to_int32(argument.value));
}

Tensor Call::optional_indices(const Argument& argument, bool contiguous) {
  return argument.is_none() ? Tensor{} : indices(argument, contiguous);
}

Tensor Call::contiguous_as(const Argument& argument, const View& view, DType dtype) {
  if (view.type->dtype == dtype && suits(view, {.contiguous = true})) return view.tensor;
  const Tensor copy = keep(framework_->copy(argument.value, element_type(dtype)));
  if (!trace_) return copy;
  Tensor same_shape = view.tensor;  // JAX gives an int64 as two halves, on one more axis.
  same_shape.data = copy.data;
  same_shape.dtype = dtype;
  return same_shape;
}

PerRow<uint64_t> Call::random_seed() {
  if (trace_) arg(Py_None, "seed").raise_value_error("is None, but JAX has no generator: pass jax.random.bits(key)");
  nb::object seed = framework_->random_seed(first_.value);
  if (PyLong_Check(seed.ptr())) return {arg(seed, "seed").bits()};
  return {.values = keep(std::move(seed))};
}

Tensor Call::updated(const Argument& argument, const Needs& needs) {
  const View found = view_to_write(argument);
  if (!found.has_dtype()) raise_wrong_dtype(argument, needs.types);
  if (suits(found, needs)) return found.tensor;

  const Tensor stand_in = keep(framework_->copy(argument.value, *found.type));
  write_backs_.emplace_back(argument.value, alive_.back());
  return stand_in;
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
  nb::object& result = results_[next_result_++];
  if (!result.is_none()) return updated({result, operation_, name, results_.size() > 1 ? "out" : nullptr}, needs);
  if (trace_) return placeholder(trace_->add_result(shape, dtype), shape, dtype, device_);
  if (only_measures()) return placeholder(&nowhere, shape, dtype, device_);
  result = allocator().empty(shape, dtype);
  return view(arg(result, name)).tensor;
}

Execution Call::prepare(size_t workspace_bytes) {
  Execution execution{.backend = backend_, .stream = framework_->current_stream(device_)};
  if (!workspace_.is_none()) {
    const Argument argument = arg(workspace_, "workspace");
    const View given = view_to_write(argument);
    if (!given.is("uint8")) raise_wrong_dtype(argument, "uint8");
    if (!given.contiguous()) argument.raise_value_error("has gaps, but must be contiguous");
    if (given.tensor.device != device_) {
      argument.raise_value_error("is on " + attribute_text(argument, "device") + ", but " + first_.name + " is on " +
                                 attribute_text(first_, "device"));
    }
    execution.workspace = given.tensor.data;
    execution.workspace_bytes = given.elements();
  } else if (workspace_bytes > 0) {
    execution.workspace = allocator().scratch(workspace_bytes, execution.stream);
    execution.workspace_bytes = workspace_bytes;
  }
  return execution;
}

nb::object Call::finish() {
  for (const auto& [destination, source] : write_backs_) framework_->assign(destination, source);
  switch (results_.size()) {
    case 0: return nb::none();
    case 1: return results_[0];
    case 2: return nb::make_tuple(results_[0], results_[1]);
    default: return nb::make_tuple(results_[0], results_[1], results_[2]);
  }
}

nb::object Call::finish_traced(nb::object arrays) {
  if (results_.empty()) return arrays;
  for (size_t index = 0; index < results_.size(); ++index) results_[index] = arrays[index];
  return finish();
}

}  // namespace sparsemla::python
