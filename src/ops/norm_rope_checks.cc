#include "ops/norm_rope_checks.h"

#include <cmath>

#include "ops/batch_checks.h"

namespace sparsemla::ops {
namespace {

NormView check_norm(Checker& check, const Norm& norm, int32_t width) {
  if (!norm.given()) {
    check.require(!norm.weight.given() && !norm.bias.given(), "norm has a weight or a bias, but no kind");
    return {};
  }
  check.require(norm.kind == NormKind::kRms || norm.kind == NormKind::kLayer, "norm.kind is ",
                static_cast<int>(norm.kind), ", but must be rms or layer");
  check.require(std::isfinite(norm.eps) && norm.eps > 0, "norm.eps is ", norm.eps, ", but must be positive and finite");
  const Range range{norm.start, norm.end.value_or(width)};
  const auto require_range = [&](bool condition, const auto&... demand) {
    return check.require(condition, "norm spans the channels from ", range.begin, " up to ", range.end, ", but ",
                         demand...);
  };
  require_range(!range.empty(), "needs at least one");
  require_range(Range{0, width}.covers(range), "a row has ", width);
  if (!require_range(range.begin % kChannelStep == 0 && range.end % kChannelStep == 0, "both must be multiples of ",
                     kChannelStep)) {
    return {};
  }
  check.require(norm.weight.given() || !norm.unit_offset, "norm.unit_offset is set, but norm has no weight");
  Axis channels = Axis::fixed("channels", range.size(), "the range from norm.start to norm.end");
  const auto optional = [&](const Name& name, const Tensor& tensor) {
    return tensor.given() ? check.input(name, tensor, kFloats, {channels}, kVectorAlignment).any_rows() : AnyRows{};
  };
  return {.channels = range,
          .weight = optional("norm.weight", norm.weight),
          .bias = optional("norm.bias", norm.bias),
          .eps = norm.eps,
          .unit_offset = norm.unit_offset,
          .centered = norm.kind == NormKind::kLayer};
}

RotationView check_rotation(Checker& check, const Rotation& rotation, const Batch& batch, Axis& rows, int32_t width) {
  if (!rotation.given()) {
    check.require(!rotation.positions.given(), "rotation.table is required");
    return {};
  }
  constexpr int32_t kStep = 2 * kChannelStep;
  Axis positions{"positions"};
  Axis columns{"columns", kMaxRotatedChannels, kStep};
  const CheckedTensor table =
      check.input("rotation.table", rotation.table, DType::kFloat32, {positions, columns}, kVectorAlignment);
  const int32_t count = columns.size;
  check.require(count % kStep == 0, "rotation.table has ", count, " columns, but needs a multiple of ", kStep);
  check.require(count <= width, "rotation.table has ", count, " columns, but a row has only ", width, " channels");
  const bool first = rotation.channels == RotatedChannels::kFirst;
  check.require(first || rotation.channels == RotatedChannels::kLast, "rotation.channels is ",
                static_cast<int>(rotation.channels), ", but must be first or last");
  check.require(rotation.positions.given() || batch.given(), "batch or rotation.positions is required");
  return {.channels = first ? Range{0, count} : Range{width - count, width},
          .table = table.matrix<const float>(),
          .table_rows = positions.size,
          .positions = check_index_vector(check, "rotation.positions", rotation.positions, rows),
          .interleaved = rotation.interleaved,
          .inverse = rotation.inverse};
}

}  // namespace

IndexVector check_index_vector(Checker& check, const Name& name, const Tensor& tensor, Axis& rows) {
  if (!tensor.given()) return {};
  const CheckedTensor checked = check.input(name, tensor, {DType::kInt32, DType::kInt64}, {rows});
  return {.words = checked.pointer<const int32_t>(), .wide = tensor.dtype == DType::kInt64};
}

NormRopeView check_norm_rope(Checker& check, const Norm& norm, const Rotation& rotation, const Batch& batch, Axis& rows,
                             int32_t width) {
  return {.norm = check_norm(check, norm, width), .rotation = check_rotation(check, rotation, batch, rows, width)};
}

BatchView check_batch_of_rotation(Checker& check, const Batch& batch, const RotationView& rotation) {
  if (!batch.given()) return {};
  const BatchView view = check_batch(check, batch);
  return rotation.given() && !rotation.positions.given() ? view : BatchView{};
}

}  // namespace sparsemla::ops
