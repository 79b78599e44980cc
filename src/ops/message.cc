#include "ops/message.h"

#include <iterator>
#include <string_view>

namespace sparsemla::ops {
namespace {

// In the order of DType.
constexpr const char* kDTypeNames[] = {"bool",    "uint8", "float8_e4m3fn", "bfloat16",     "float16",
                                       "float32", "int32", "int64",         "float4_e2m1fn"};

}  // namespace

std::ostream& operator<<(std::ostream& out, const Name& name) {
  return out << name.pieces[0] << name.pieces[1] << name.pieces[2];
}

std::ostream& operator<<(std::ostream& out, DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return out << (index < std::size(kDTypeNames) ? kDTypeNames[index] : "unknown");
}

std::ostream& operator<<(std::ostream& out, DTypes dtypes) {
  Alternatives names;
  for (size_t index = 0; index < std::size(kDTypeNames); ++index) {
    if (dtypes.contains(static_cast<DType>(index))) names.add(kDTypeNames[index]);
  }
  return out << names.text();
}

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.kind == DeviceKind::kCpu ? out << "cpu" : out << "cuda:" << device.index;
}

std::ostream& operator<<(std::ostream& out, Quantity quantity) {
  std::string_view unit = quantity.unit;
  if (!unit.ends_with('s')) return out << unit << ' ' << quantity.count;
  if (quantity.count == 1) unit.remove_suffix(1);
  return out << quantity.count << ' ' << unit;
}

std::ostream& operator<<(std::ostream& out, ShapeOf shape) {
  out << '[';
  for (int axis = 0; axis < shape.tensor.rank; ++axis) out << (axis > 0 ? ", " : "") << shape.tensor.shape[axis];
  return out << ']';
}

}  // namespace sparsemla::ops
