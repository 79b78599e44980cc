#include "tensors/framework.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <list>
#include <utility>
#include <vector>

#include "interpreter.h"

namespace sparsemla::python {
namespace {

nb::handle framework_finder;
thread_local bool dispatching = false;

const DLPackExchangeAPI* find_table(nb::handle type) {
  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName) == 0) return nullptr;
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  const auto* table = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return table != nullptr && table->dltensor_from_py_object_no_sync != nullptr ? table : nullptr;
}

void* address_of(const DLTensor& tensor) { return static_cast<std::byte*>(tensor.data) + tensor.byte_offset; }

void set_type(View& view, const ElementType* type, int element_bytes) {
  view.type = type;
  view.element_bytes = element_bytes;
  if (type != nullptr) view.tensor.dtype = type->dtype.value_or(DType::kUInt8);
}

View view_from_description(nb::handle description) {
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
  }
  if (!view.strides_known) {
    view.given_shape = shape;
    view.given_byte_strides = strides;
  }
  for (int64_t& stride : strides) stride /= std::max(view.element_bytes, 1);
  view.set_layout(shape, strides);
  return view;
}

}  // namespace

template <class... Arguments>
nb::object Framework::call(const char* function, Arguments&&... arguments) const {
  return call_python(nb::getattr(module_, function), std::forward<Arguments>(arguments)...);
}

Framework::Framework(nb::handle tensor, nb::handle module)
    : type_(tensor.type().inc_ref()),
      module_(module.inc_ref()),
      traced_(nb::hasattr(module, "custom_call")),
      table_(traced_ ? nullptr : find_table(type_)),
      intercepts_(nb::hasattr(module, "intercepts") && call("intercepts", type_).is(Py_True)) {
  if (nb::hasattr(module, "autograd")) autograd_.emplace(call("autograd", tensor));
  if (nb::hasattr(module, "direct_allocator")) find_direct_allocator();
}

void Framework::find_direct_allocator() {
  const nb::object found = call("direct_allocator", type_);
  if (found.is_none()) return;
  direct_.on_cpu = nb::getattr(found, "on_cpu").release();
  direct_.on_current_gpu = nb::getattr(found, "on_current_gpu").release();
  direct_.current_gpu = nb::getattr(found, "current_gpu").release();
  direct_.reserve_on_gpu = nb::getattr(found, "reserve_on_gpu").release();
  direct_.release_on_gpu = nb::getattr(found, "release_on_gpu").release();
  for (size_t index = 0; index < direct_.dtypes.size(); ++index) {
    direct_.dtypes[index] = found.attr("dtype")(element_type(static_cast<DType>(index)).name).release();
  }
}

void Framework::set_finder(nb::handle finder) { framework_finder = finder.inc_ref(); }

const Framework* Framework::of(nb::handle object) {
  static std::list<Framework> known;  // Guarded by the GIL.
  const nb::handle type = object.type();
  for (const Framework& framework : known) {
    if (framework.type_.is(type)) return &framework;
  }
  const nb::object module = call_python(framework_finder, type);
  return module.is_none() ? nullptr : &known.emplace_back(Framework(object, module));
}

const char* Framework::kind() const { return nb::borrow<nb::str>(module_.attr("KIND")).c_str(); }

bool Framework::intercepts() const { return intercepts_ && !dispatching; }

nb::object Framework::dispatch(const char* operation, const nb::tuple& arguments) const {
  struct Scope {
    Scope() { dispatching = true; }
    ~Scope() { dispatching = false; }
  } const scope;
  return call("dispatch", operation, arguments);
}

View Framework::view(nb::handle tensor) const {
  return table_ != nullptr ? view_from_table(tensor) : view_from_description(call("describe", tensor));
}

View Framework::outline(nb::handle tensor) const { return view_from_description(call("outline", tensor)); }

View Framework::view_from_table(nb::handle tensor) const {
  DLTensor source;
  if (table_->dltensor_from_py_object_no_sync(tensor.ptr(), &source) != 0) throw nb::python_error();

  View view;
  view.tensor.data = address_of(source);
  const DLDeviceType device_type = source.device.device_type;
  if (device_type == kDLCUDA) {
    view.tensor.device = {DeviceKind::kCuda, source.device.device_id};
  } else {
    view.on_known_device = device_type == kDLCPU || device_type == kDLCUDAHost;
  }
  set_type(view, find_element_type(source.dtype), source.dtype.bits * source.dtype.lanes / 8);
  const auto rank = static_cast<size_t>(source.ndim);
  view.set_layout({source.shape, rank}, {source.strides, rank});
  return view;
}

void* Framework::current_stream(Device device) const {
  if (device.kind == DeviceKind::kCpu) return nullptr;
  if (table_ == nullptr) {
    return reinterpret_cast<void*>(nb::cast<uintptr_t>(call("current_stream", device.index)));
  }
  void* stream = nullptr;
  if (table_->current_work_stream(kDLCUDA, device.index, &stream) != 0) throw nb::python_error();
  return stream;
}

nb::object Framework::empty(nb::handle like, const nb::object& shape, DType dtype) const {
  return call("empty", like, shape, element_type(dtype).name);
}

nb::object Framework::random_seed(nb::handle like) const { return call("random_seed", like); }

nb::object Framework::copy(nb::handle tensor, const ElementType& type) const { return call("copy", tensor, type.name); }

nb::object Framework::saturate_to_int32(nb::handle tensor) const { return call("saturate_to_int32", tensor); }

void Framework::assign(nb::handle destination, nb::handle source) const { call("assign", destination, source); }

}  // namespace sparsemla::python
