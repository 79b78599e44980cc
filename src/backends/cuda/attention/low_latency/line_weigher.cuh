// A tile's second step: a warp turns one Q row's logits into probs, two keys to a lane. As in the general kernel a
// key's exponent rides in its prob; here each group's remaining scale does too, so the values need no scaling.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/key_scales.cuh"
#include "backends/cuda/attention/low_latency/storage.cuh"
#include "backends/cuda/attention/totals.cuh"
#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/ptx/pairs.cuh"

namespace sparsemla::gpu::sm90::low_latency {

template <class Shape>
class Softmax {
  using Row = typename Shape::Row;

  // The largest prob. Times a remainder, which is below 2^7, it fits in f16.
  static constexpr float kTopProbLog = 8.0F;

 public:
  __device__ __forceinline__ Softmax(Storage<Shape>& shared, const ThreadCoord& coord)
      : shared_(shared), q_row_(coord.warp), lane_(coord.lane) {}

  // The lanes past `keys` read their neighbours' scales, for their own rows were never written.
  template <class Mask>
  __device__ __forceinline__ void compute_probs(const std::byte* stage, int keys, const Mask& mask) {
    const float2 logits = load_logits(mask);
    const std::byte* rows = stage + (2 * lane_ & (keys - 1)) * Row::kStride;
    const KeyScales<Shape> first(rows);
    const KeyScales<Shape> second(rows + Row::kStride);
    state_.max_logit = fmaxf(state_.max_logit, fmaxf(logits.x, logits.y));

    const float2 raised = {logits.x + static_cast<float>(first.exponent()),
                           logits.y + static_cast<float>(second.exponent())};
    const float before = state_.row_max;
    state_.row_max = largest_in_warp(fmaxf(before, __fadd_ru(fmaxf(raised.x, raised.y), -kTopProbLog)));
    const float2 probs = {ptx::exp2_approx(raised.x - state_.row_max), ptx::exp2_approx(raised.y - state_.row_max)};
#pragma unroll
    for (int group = 0; group < Row::kGroups; ++group)
      store<DType::kFloat16>(group, probs.x * first.remainder(group), probs.y * second.remainder(group));

    const float2 plain = {probs.x * power_of_two(-first.exponent()), probs.y * power_of_two(-second.exponent())};
    if constexpr (Shape::kPlainValues) store<Row::kPlainType>(Row::kGroups, plain.x, plain.y);
    const float factor = ptx::exp2_approx(before - state_.row_max);
    state_.row_sum = fmaf(state_.row_sum, factor, plain.x + plain.y);
    if (lane_ == 0) shared_.acc_factors[q_row_] = factor;
  }

  // After the last tile.
  __device__ __forceinline__ SoftmaxState finish() const {
    float row_sum = state_.row_sum;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      row_sum += __shfl_xor_sync(kAllLanes, row_sum, distance);
    return {state_.row_max, row_sum, largest_in_warp(state_.max_logit)};
  }

 private:
  template <class Mask>
  __device__ __forceinline__ float2 load_logits(const Mask& mask) const {
    float2 acc{};
#pragma unroll
    for (auto& quarter : shared_.quarter_logits) {
      const float2 pair = *reinterpret_cast<const float2*>(&quarter[q_row_][2 * lane_]);
      acc = {acc.x + pair.x, acc.y + pair.y};
    }
    const float factor = shared_.logit_factors[q_row_];
    float logits[2] = {saturating_mul(acc.x, factor), saturating_mul(acc.y, factor)};
    mask(logits);
    return {logits[0], logits[1]};
  }

  template <DType kType>
  __device__ __forceinline__ void store(int set, float first, float second) const {
    (&shared_.probs[set].piece(q_row_, lane_ / 4).x)[lane_ % 4] = ptx::pack_pair<kType>(first, second);
  }

  Storage<Shape>& shared_;
  const int q_row_;
  const int lane_;
  SoftmaxState state_{kNoRowMax, 0.0F, -kInfinity};  // The row_sum and the peak are those of this lane's keys.
};

}  // namespace sparsemla::gpu::sm90::low_latency
