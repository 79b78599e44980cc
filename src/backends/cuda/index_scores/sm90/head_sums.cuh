// The weighted sum over heads of one lane's dot products.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/output.cuh"
#include "backends/cuda/index_scores/sm90/columns.h"

namespace sparsemla::gpu::sm90::scores {

// A value for each of a lane's tokens and each of its two keys.
template <class Columns>
struct LaneValues {
  float of[Columns::kLaneTokens][2] = {};
};

template <class Columns>
class HeadSums {
 public:
  // `weights` are those of the product's tokens, in shared memory. With `poisoned` every sum is NaN.
  __device__ __forceinline__ HeadSums(const float* weights, bool poisoned) {
    const float half = poisoned ? kNaN : 0.5F;
    const float* own = weights + threadIdx.x % kQuadLanes * Columns::kSlots;
#pragma unroll
    for (int slot = 0; slot < Columns::kSlots; slot += 4) {
      const float4 four = *reinterpret_cast<const float4*>(own + slot);
      half_weights_[slot] = four.x * half;
      half_weights_[slot + 1] = four.y * half;
      half_weights_[slot + 2] = four.z * half;
      half_weights_[slot + 3] = four.w * half;
    }
  }

  // The part that needs the accumulators, and so holds up the next product.
  __device__ __forceinline__ void reduce(const float (&dots)[2 * Columns::kSlots]) {
    constexpr int kQuarters = Columns::kLaneQuarters;
#pragma unroll
    for (int token = 0; token < Columns::kLaneTokens; ++token) {
      float quarters[2][kQuarters] = {};
#pragma unroll
      for (int head = 0; head < Columns::kQuarterHeads; ++head) {
#pragma unroll
        for (int quarter = 0; quarter < kQuarters; ++quarter) {
          const int slot = (token * kQuarters + quarter) * Columns::kQuarterHeads + head;
#pragma unroll
          for (int key = 0; key < 2; ++key) {
            float& sum = quarters[key][quarter];
            sum = fmaf(half_weights_[slot], gpu::twice_relu(dots[register_of(slot, key)]), sum);
          }
        }
      }
      sums_.of[token][0] = add_in_pairs<kQuarters>(quarters[0]);
      sums_.of[token][1] = add_in_pairs<kQuarters>(quarters[1]);
    }
  }

  // For the tile that was reduced last. Lanes that share a token have a part each.
  __device__ __forceinline__ const LaneValues<Columns>& sums() const { return sums_; }

 private:
  template <int kCount>
  __device__ __forceinline__ static float add_in_pairs(const float* values) {
    if constexpr (kCount == 1) {
      return values[0];
    } else {
      return add_in_pairs<kCount / 2>(values) + add_in_pairs<kCount / 2>(values + kCount / 2);
    }
  }

  float half_weights_[Columns::kSlots];
  LaneValues<Columns> sums_;
};

}  // namespace sparsemla::gpu::sm90::scores
