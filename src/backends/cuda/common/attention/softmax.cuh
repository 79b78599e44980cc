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

// A thread's base-2 logits of one tile, each plus its key's exponent. For line block b, values 4b and 4b + 1 are its
// two lines for its first key; the next two, for its second.
template <class Config>
struct TileLogits {
  float values[Config::kSums];
  int exponents[2];
};

// The squads share the references, and may weigh only in turn. Each keeps the mass of the tiles that it weighed.
template <class Config>
class Softmax {
  static constexpr int kLineBlocks = Config::kLines / 8;
  using Barrier = SquadBarrier<Config>;
  using Logits = TileLogits<Config>;
  using Row = typename Config::Row;

 public:
  // The squads synchronise between this and the first tile.
  __device__ __forceinline__ Softmax(Storage<Config>& shared, const Seat& seat) : shared_(shared), seat_(seat) {
    if (own_line() < Config::kLines) {
      shared_.references[own_line()] = kNoReference;
#pragma unroll
      for (auto& peaks : shared_.warp_peaks) peaks[own_line()] = -kInfinity;
    }
  }

  // Each of the first threads looks after one line.
  __device__ __forceinline__ int own_line() const { return own_warp() * kWarpSize + seat_.lane; }

  __device__ __forceinline__ void track_peaks(const Logits& logits) const {
    const auto upper = static_cast<float>(logits.exponents[0]);
    const auto lower = static_cast<float>(logits.exponents[1]);
#pragma unroll
    for (int block = 0; block < kLineBlocks; ++block) {
      const float* four = logits.values + 4 * block;
      const float2 peak = {warp_max(fmaxf(four[0] - upper, four[2] - lower)),
                           warp_max(fmaxf(four[1] - upper, four[3] - lower))};
      if (seat_.row() == 0) {
        float2& kept = line_pair(shared_.warp_peaks[own_warp()], seat_, block);
        kept = {fmaxf(kept.x, peak.x), fmaxf(kept.y, peak.y)};
      }
    }
  }

  // Stores a tile's weights, and returns whether the references moved. `factors` then holds what the sums so far must
  // be multiplied by.
  __device__ __forceinline__ bool weigh(const Logits& logits, float* factors, Operand<Config::kLines>* weights) {
    References references = load_references();
    const bool moves = Barrier::sync_any(largest_excess(logits, references) > kLargestWeightLog, seat_.squad);
    if (__builtin_expect(moves, 0)) {
      move_references(logits, factors);
      references = load_references();
    }
    store_weights(logits, references, weights);
    return moves;
  }

  __device__ __forceinline__ void rescale(float* factors) {
#pragma unroll
    for (int block = 0; block < kLineBlocks; ++block) {
      const float2 factor = line_pair(factors, seat_, block);
      masses_[block] = {masses_[block].x * factor.x, masses_[block].y * factor.y};
    }
  }

  // By both squads. Returns the totals of `own_line`, where there is one.
  __device__ __forceinline__ SoftmaxTotals finish() const {
#pragma unroll
    for (int block = 0; block < kLineBlocks; ++block) {
      const float2 mass = {warp_sum(masses_[block].x), warp_sum(masses_[block].y)};
      if (seat_.row() == 0) line_pair(shared_.warp_values[own_warp()], seat_, block) = mass;
    }
    BothSquadsBarrier<Config>::sync();
    if (own_line() >= Config::kLines) return {};
    SoftmaxTotals totals{shared_.references[own_line()], 0.0F, -kInfinity};
#pragma unroll
    for (int warp = 0; warp < Config::kBothSquadsWarps; ++warp) {
      totals.mass += shared_.warp_values[warp][own_line()];
      totals.peak = fmaxf(totals.peak, shared_.warp_peaks[warp][own_line()]);
    }
    return totals;
  }

 private:
  __device__ __forceinline__ int own_warp() const { return warp_among_squads<Config>(seat_); }

  // All at once: no load can pass the stores of the weights.
  struct References {
    float2 pairs[kLineBlocks];
  };

  __device__ __forceinline__ References load_references() const {
    References references;
#pragma unroll
    for (int block = 0; block < kLineBlocks; ++block)
      references.pairs[block] = line_pair(shared_.references, seat_, block);
    return references;
  }

  __device__ __forceinline__ static float largest_excess(const Logits& logits, const References& references) {
    float2 excess{-kInfinity, -kInfinity};
#pragma unroll
    for (int block = 0; block < kLineBlocks; ++block) {
      const float2 reference = references.pairs[block];
      const float* four = logits.values + 4 * block;
      excess = {fmaxf(excess.x, fmaxf(four[0], four[2]) - reference.x),
                fmaxf(excess.y, fmaxf(four[1], four[3]) - reference.y)};
    }
    return fmaxf(excess.x, excess.y);
  }

  __device__ __forceinline__ void store_weights(const Logits& logits, const References& references,
                                                Operand<Config::kLines>* weights) {
    const float upper = power_of_two(-logits.exponents[0]);
    const float lower = power_of_two(-logits.exponents[1]);
#pragma unroll
    for (int block = 0; block < kLineBlocks; ++block) {
      const float2 reference = references.pairs[block];
      const float* four = logits.values + 4 * block;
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
      const float* four = logits.values + 4 * block;
      const float2 largest = {warp_max(fmaxf(four[0], four[2])), warp_max(fmaxf(four[1], four[3]))};
      if (seat_.row() == 0) line_pair(shared_.warp_values[own_warp()], seat_, block) = largest;
    }
    Barrier::sync(seat_.squad);
    const int line = seat_.warp * kWarpSize + seat_.lane;
    if (line < Config::kLines) {
      const float before = shared_.references[line];
      float after = before;
#pragma unroll
      for (int warp = 0; warp < Config::kSquadWarps; ++warp) {
        after = fmaxf(after, shared_.warp_values[seat_.squad * Config::kSquadWarps + warp][line] - kFreshWeightLog);
      }
      shared_.references[line] = after;
      factors[line] = fast_exp2(before - after);
    }
    Barrier::sync(seat_.squad);
    rescale(factors);
  }

  // Transposed, so that each line's weights are contiguous.
  template <DType kType>
  __device__ __forceinline__ void store_block(Operand<Config::kLines>& weights, int block, float2 first,
                                              float2 second) const {
    Config::Arch::store_transposed(weights, 8 * block, 2 * seat_.warp, seat_.lane, pack_pair<kType>(first.x, first.y),
                                   pack_pair<kType>(second.x, second.y));
  }

  Storage<Config>& shared_;
  const Seat& seat_;
  float2 masses_[kLineBlocks] = {};
};

}  // namespace sparsemla::gpu::attention
