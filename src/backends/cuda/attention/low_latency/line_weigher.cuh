// A tile's second step: a warp turns one line's logits into weights, two keys to a lane. As in the general kernel a
// key's exponent rides in its weight; here each group's remaining scale does too, so the values need no scaling.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/key_scales.cuh"
#include "backends/cuda/attention/low_latency/storage.cuh"
#include "backends/cuda/attention/totals.cuh"
#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/ptx/pairs.cuh"

namespace sparsemla::gpu::sm90::short_parts {

template <class Shape>
class LineWeigher {
  using Row = typename Shape::Row;

  // The largest weight. Times a remainder, which is below 2^7, it fits in f16.
  static constexpr float kTopWeightLog = 8.0F;

 public:
  __device__ __forceinline__ LineWeigher(ShortStorage<Shape>& shared, const Seat& seat)
      : shared_(shared), line_(seat.warp), lane_(seat.lane) {}

  // The lanes past `keys` read their neighbours' scales, for their own rows were never written.
  template <class Mask>
  __device__ __forceinline__ void weigh(const std::byte* stage, int keys, const Mask& mask) {
    const float2 logits = load_logits(mask);
    const std::byte* rows = stage + (2 * lane_ & (keys - 1)) * Row::kStride;
    const KeyScales<Shape> first(rows);
    const KeyScales<Shape> second(rows + Row::kStride);
    totals_.peak = fmaxf(totals_.peak, fmaxf(logits.x, logits.y));

    const float2 raised = {logits.x + static_cast<float>(first.exponent()),
                           logits.y + static_cast<float>(second.exponent())};
    const float before = totals_.reference;
    totals_.reference = largest_in_warp(fmaxf(before, __fadd_ru(fmaxf(raised.x, raised.y), -kTopWeightLog)));
    const float2 weights = {ptx::exp2_approx(raised.x - totals_.reference),
                            ptx::exp2_approx(raised.y - totals_.reference)};
#pragma unroll
    for (int group = 0; group < Row::kGroups; ++group)
      store<DType::kFloat16>(group, weights.x * first.remainder(group), weights.y * second.remainder(group));

    const float2 plain = {weights.x * power_of_two(-first.exponent()), weights.y * power_of_two(-second.exponent())};
    if constexpr (Shape::kPlainValues) store<Row::kPlainType>(Row::kGroups, plain.x, plain.y);
    const float factor = ptx::exp2_approx(before - totals_.reference);
    totals_.mass = fmaf(totals_.mass, factor, plain.x + plain.y);
    if (lane_ == 0) shared_.sum_factors[line_] = factor;
  }

  // After the last tile.
  __device__ __forceinline__ SoftmaxTotals finish() const {
    float mass = totals_.mass;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) mass += __shfl_xor_sync(kAllLanes, mass, distance);
    return {totals_.reference, mass, largest_in_warp(totals_.peak)};
  }

 private:
  template <class Mask>
  __device__ __forceinline__ float2 load_logits(const Mask& mask) const {
    float2 sums{};
#pragma unroll
    for (auto& quarter : shared_.quarter_sums) {
      const float2 pair = *reinterpret_cast<const float2*>(&quarter[line_][2 * lane_]);
      sums = {sums.x + pair.x, sums.y + pair.y};
    }
    const float factor = shared_.logit_factors[line_];
    float logits[2] = {saturating_mul(sums.x, factor), saturating_mul(sums.y, factor)};
    mask(logits);
    return {logits[0], logits[1]};
  }

  template <DType kType>
  __device__ __forceinline__ void store(int set, float first, float second) const {
    (&shared_.weights[set].piece(line_, lane_ / 4).x)[lane_ % 4] = ptx::pack_pair<kType>(first, second);
  }

  ShortStorage<Shape>& shared_;
  const int line_;
  const int lane_;
  SoftmaxTotals totals_{kNoReference, 0.0F, -kInfinity};  // The mass and the peak are those of this lane's keys.
};

}  // namespace sparsemla::gpu::sm90::short_parts
