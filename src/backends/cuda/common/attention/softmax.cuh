// The online softmax of one item, in base 2, over logits that have the keys along the warps.
//
// A weight is 2^(logit + key's exponent - reference): the key's scale rides in its weight, so that f16 spends its
// range on the keys that matter to the output. A line's reference moves only when a weight would overflow, which
// spares nearly every tile the maximum across warps and the rescaling of the sums.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/storage.cuh"
#include "backends/cuda/common/attention/totals.cuh"
#include "backends/cuda/common/pairs.cuh"

namespace sparsemla::gpu::attention {

template <class Config>
class Softmax {
  static constexpr int kLineBlocks = Config::kLines / 8;
  using Barrier = ScorerBarrier<Config>;
  using Row = typename Config::Row;

 public:
  // For line block b, entries 4b and 4b + 1 are a thread's two lines for its first key; the next two, for its second.
  using Logits = float[Config::kSums];

  // The scorers synchronise between this and the first tile.
  __device__ __forceinline__ Softmax(Storage<Config>& shared, const Seat& seat) : shared_(shared), seat_(seat) {
    if (own_line() < Config::kLines) {
      shared_.references[own_line()] = kNoReference;
#pragma unroll
      for (auto& peaks : shared_.warp_peaks) peaks[own_line()] = -kInfinity;
    }
  }

  // Each of the first threads looks after one line.
  __device__ __forceinline__ int own_line() const { return seat_.warp * kWarpSize + seat_.lane; }

  __device__ __forceinline__ void track_peaks(const Logits& logits, const int (&exponents)[2]) const {
    const auto upper = static_cast<float>(exponents[0]);
    const auto lower = static_cast<float>(exponents[1]);
#pragma unroll
    for (int block = 0; block < kLineBlocks; ++block) {
      const float* four = logits + 4 * block;
      const float2 peak = {warp_max(fmaxf(four[0] - upper, four[2] - lower)),
                           warp_max(fmaxf(four[1] - upper, four[3] - lower))};
      if (seat_.row() == 0) {
        float2& kept = line_pair(shared_.warp_peaks[seat_.warp], seat_, block);
        kept = {fmaxf(kept.x, peak.x), fmaxf(kept.y, peak.y)};
      }
    }
  }

  // Returns whether the references moved; `factors` then holds what the sums so far must be multiplied by.
  __device__ __forceinline__ bool make_room(const Logits& logits, float* factors) {
    float excess = -kInfinity;
#pragma unroll
    for (int block = 0; block < kLineBlocks; ++block) {
      const float2 reference = line_pair(shared_.references, seat_, block);
      const float* four = logits + 4 * block;
      excess = fmaxf(excess, fmaxf(fmaxf(four[0], four[2]) - reference.x, fmaxf(four[1], four[3]) - reference.y));
    }
    if (!Barrier::sync_any(excess > kLargestWeightLog)) return false;
    move_references(logits, factors);
    return true;
  }

  __device__ __forceinline__ void store_weights(const Logits& logits, const int (&exponents)[2],
                                                Operand<Config::kLines>* weights) {
    const float upper = power_of_two(-exponents[0]);
    const float lower = power_of_two(-exponents[1]);
#pragma unroll
    for (int block = 0; block < kLineBlocks; ++block) {
      const float2 reference = line_pair(shared_.references, seat_, block);
      const float* four = logits + 4 * block;
      const float2 first = {fast_exp2(four[0] - reference.x), fast_exp2(four[1] - reference.y)};
      const float2 second = {fast_exp2(four[2] - reference.x), fast_exp2(four[3] - reference.y)};
      float2& mass = masses_[block];
      mass = {fmaf(second.x, lower, fmaf(first.x, upper, mass.x)), fmaf(second.y, lower, fmaf(first.y, upper, mass.y))};
      if constexpr (Config::kQuantizedValues) store_block<DType::kFloat16>(weights[0], block, first, second);
      if constexpr (Config::kPlainValues) {
        store_block<Row::kPlainType>(weights[Config::kQuantizedValues ? 1 : 0], block,
                                     {first.x * upper, first.y * upper}, {second.x * lower, second.y * lower});
      }
    }
  }

  // The totals of `own_line`, where there is one.
  __device__ __forceinline__ SoftmaxTotals finish() const {
#pragma unroll
    for (int block = 0; block < kLineBlocks; ++block) {
      const float2 mass = {warp_sum(masses_[block].x), warp_sum(masses_[block].y)};
      if (seat_.row() == 0) line_pair(shared_.warp_values[seat_.warp], seat_, block) = mass;
    }
    Barrier::sync();
    if (own_line() >= Config::kLines) return {};
    SoftmaxTotals totals{shared_.references[own_line()], 0.0F, -kInfinity};
#pragma unroll
    for (int warp = 0; warp < Config::kScorerWarps; ++warp) {
      totals.mass += shared_.warp_values[warp][own_line()];
      totals.peak = fmaxf(totals.peak, shared_.warp_peaks[warp][own_line()]);
    }
    return totals;
  }

 private:
  // Over the 8 lanes that hold the same lines.
  __device__ __forceinline__ static float warp_max(float value) {
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2)
      value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }

  __device__ __forceinline__ static float warp_sum(float value) {
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
  }

  __device__ __forceinline__ void move_references(const Logits& logits, float* factors) {
#pragma unroll
    for (int block = 0; block < kLineBlocks; ++block) {
      const float* four = logits + 4 * block;
      const float2 largest = {warp_max(fmaxf(four[0], four[2])), warp_max(fmaxf(four[1], four[3]))};
      if (seat_.row() == 0) line_pair(shared_.warp_values[seat_.warp], seat_, block) = largest;
    }
    Barrier::sync();
    if (own_line() < Config::kLines) {
      const float before = shared_.references[own_line()];
      float after = before;
#pragma unroll
      for (const auto& largest : shared_.warp_values) after = fmaxf(after, largest[own_line()] - kFreshWeightLog);
      shared_.references[own_line()] = after;
      factors[own_line()] = fast_exp2(before - after);
    }
    Barrier::sync();
#pragma unroll
    for (int block = 0; block < kLineBlocks; ++block) {
      const float2 factor = line_pair(factors, seat_, block);
      masses_[block] = {masses_[block].x * factor.x, masses_[block].y * factor.y};
    }
  }

  // Transposed, so that each line's weights are contiguous.
  template <DType kType>
  __device__ __forceinline__ void store_block(Operand<Config::kLines>& weights, int block, float2 first,
                                              float2 second) const {
    Config::Arch::store_transposed(weights, 8 * block, 2 * seat_.warp, seat_.lane, pack_pair<kType>(first.x, first.y),
                                   pack_pair<kType>(second.x, second.y));
  }

  Storage<Config>& shared_;
  const Seat seat_;
  float2 masses_[kLineBlocks] = {};
};

}  // namespace sparsemla::gpu::attention
