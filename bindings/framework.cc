#include "framework.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <list>
#include <vector>

namespace sparsemla::python {
namespace {

nb::handle framework_finder;

const dlpack::ExchangeTable* find_table(nb::handle type) {
  const nb::object capsule = nb::getattr(type, dlpack::kTableAttribute, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::kTableCapsule) == 0) return nullptr;
  const auto* table =
      static_cast<const dlpack::ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kTableCapsule));
  while (table != nullptr && table->version.major != dlpack::kMajorVersion) table = table->older;
  return table != nullptr && table->view != nullptr ? table : nullptr;
}

nb::object to_tuple(std::span<const int64_t> values) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(values)));
  if (!tuple) throw nb::python_error();
  for (Py_ssize_t i = 0; i < std::ssize(values); ++i) {
    PyTuple_SetItem(tuple.ptr(), i, nb::int_(values[i]).release().ptr());
  }
  return tuple;
}

void* address_of(const dlpack::Tensor& tensor) { return static_cast<std::byte*>(tensor.data) + tensor.byte_offset; }

void set_type(View& view, const ElementType* type, int element_bytes) {
  view.type = type;
  view.element_bytes = element_bytes;
  if (type != nullptr) view.tensor.dtype = type->dtype.value_or(DType::kUInt8);
}

}  // namespace

Framework::Framework(nb::handle type, nb::handle module)
    : type_(type.inc_ref()), module_(module.inc_ref()), table_(find_table(type)) {}

void Framework::set_finder(nb::handle finder) { framework_finder = finder.inc_ref(); }

const Framework* Framework::of(nb::handle object) {
  static std::list<Framework> known;  // Guarded by the GIL.
  const nb::handle type = object.type();
  for (const Framework& framework : known) {
    if (framework.type_.is(type)) return &framework;
  }
  const nb::object module = framework_finder(type);
  return module.is_none() ? nullptr : &known.emplace_back(Framework(type, module));
}

const char* Framework::kind() const { return nb::borrow<nb::str>(module_.attr("KIND")).c_str(); }

View Framework::view(nb::handle tensor) const {
  return table_ != nullptr ? view_from_table(tensor) : view_from_module(tensor);
}

View Framework::view_from_table(nb::handle tensor) const {
  dlpack::Tensor source;
  if (table_->view(tensor.ptr(), &source) != 0) throw nb::python_error();

  View view;
  view.tensor.data = address_of(source);
  const int32_t device_type = source.device.device_type;
  if (device_type == nb::device::cuda::value) {
    view.tensor.device = {DeviceKind::kCuda, source.device.device_id};
  } else {
    view.on_known_device = device_type == nb::device::cpu::value || device_type == nb::device::cuda_host::value;
  }
  set_type(view, find_element_type(source.dtype), source.dtype.bits * source.dtype.lanes / 8);
  const auto rank = static_cast<size_t>(source.ndim);
  view.set_layout({source.shape, rank}, {source.strides, rank});
  return view;
}

View Framework::view_from_module(nb::handle tensor) const {
  const nb::object description = module_.attr("describe")(tensor);

  View view;
  view.tensor.data = reinterpret_cast<void*>(nb::cast<uintptr_t>(description.attr("address")));
  const auto device = nb::cast<std::string_view>(description.attr("device"));
  if (device == "cuda") {
    view.tensor.device = {DeviceKind::kCuda, nb::cast<int>(description.attr("device_index"))};
  } else {
    view.on_known_device = device == "cpu";
  }
  set_type(view, find_element_type(nb::cast<std::string_view>(description.attr("dtype"))),
           nb::cast<int>(description.attr("element_bytes")));
  view.writable = nb::cast<bool>(description.attr("writable"));

  const auto shape = nb::cast<std::vector<int64_t>>(description.attr("shape"));
  auto strides = nb::cast<std::vector<int64_t>>(description.attr("byte_strides"));
  for (size_t axis = 0; axis < shape.size() && view.element_bytes > 0; ++axis) {
    if (shape[axis] > 1 && strides[axis] % view.element_bytes != 0) view.strides_known = false;
    strides[axis] /= view.element_bytes;
  }
  view.set_layout(shape, strides);
  return view;
}

void* Framework::current_stream(Device device) const {
  if (device.kind == DeviceKind::kCpu) return nullptr;
  if (table_ == nullptr) {
    return reinterpret_cast<void*>(nb::cast<uintptr_t>(module_.attr("current_stream")(device.index)));
  }
  void* stream = nullptr;
  if (table_->current_stream(nb::device::cuda::value, device.index, &stream) != 0) throw nb::python_error();
  return stream;
}

// Results do not come from the table: PyTorch would wrap them as foreign memory, which record_stream ignores.
nb::object Framework::empty(nb::handle like, std::span<const int64_t> shape, DType dtype) const {
  return module_.attr("empty")(like, to_tuple(shape), element_type(dtype).name);
}

Scratch Framework::scratch(nb::handle like, Device device, size_t bytes) const {
  auto size = static_cast<int64_t>(bytes);
  Scratch scratch;
  if (table_ != nullptr && device.kind == DeviceKind::kCuda) {
    int64_t stride = 1;
    dlpack::Tensor prototype{.device = {nb::device::cuda::value, device.index},
                             .ndim = 1,
                             .dtype = nb::dtype<uint8_t>(),
                             .shape = &size,
                             .strides = &stride};
    dlpack::ManagedTensor* managed = nullptr;
    // A failure is repeated below, where the framework raises its own kind of error.
    if (table_->allocate(&prototype, &managed, nullptr, [](void*, const char*, const char*) {}) == 0) {
      scratch.managed.reset(managed);
      scratch.data = address_of(managed->tensor);
      return scratch;
    }
  }
  scratch.tensor = empty(like, {&size, 1}, DType::kUInt8);
  scratch.data = view(scratch.tensor).tensor.data;
  return scratch;
}

nb::object Framework::random_seed(nb::handle like) const { return module_.attr("random_seed")(like); }

nb::object Framework::copy(nb::handle tensor, const ElementType& type) const {
  return module_.attr("copy")(tensor, type.name);
}

nb::object Framework::saturate_to_int32(nb::handle tensor) const { return module_.attr("saturate_to_int32")(tensor); }

void Framework::assign(nb::handle destination, nb::handle source) const { module_.attr("assign")(destination, source); }

}  // namespace sparsemla::python
