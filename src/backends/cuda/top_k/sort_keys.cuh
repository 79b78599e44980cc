// A sort's keys, less the bits that they all share.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/top_k/plan.h"

namespace sparsemla::gpu::selection {

inline constexpr int kSortWarps = kThreads / kWarpSize;

// The most results that a thread sorts.
template <class Result>
inline constexpr int kOwnResults = kSortBytes / sizeof(Result) / kThreads;

template <class Key>
__device__ __forceinline__ int bit_width(Key key) {
  return sizeof(Key) == 4 ? 32 - __clz(static_cast<int>(key)) : 64 - __clzll(static_cast<long long>(key));
}

// Numbers the keys from the best down, in as few bits as a subtraction and a shift can.
template <class Key>
struct KeyScale {
  Key best;
  int unit_bits;  // The keys agree in this many low bits, as those of widened 16-bit floats do.
  int bits;       // Of the largest depth.

  __device__ Key depth(Key key) const { return (best - key) >> unit_bits; }
};

// It lives in shared memory.
template <class Key>
class KeySurvey {
 public:
  // For all threads of a block, each with some of the keys. `common` is one key that all of them pass.
  template <int kCount>
  __device__ KeyScale<Key> scale_of(const Key (&keys)[kCount], Key common) {
    Key best = common;
    Key worst = common;
    Key differing = 0;
#pragma unroll
    for (const Key key : keys) {
      best = max(best, key);
      worst = min(worst, key);
      differing |= key ^ common;
    }
    const Extent of_warp = Extent{best, worst, differing & -differing}.of_warp();
    if (lane_index() == 0) of_warps_[warp_index()] = of_warp;
    __syncthreads();
    const Extent all = of_warps_[lane_index() % kSortWarps].of_warp();
    const int unit_bits = max(bit_width(all.unit) - 1, 0);
    return {all.best, unit_bits, bit_width((all.best - all.worst) >> unit_bits)};
  }

 private:
  struct alignas(16) Extent {
    Key best;
    Key worst;
    Key unit;  // The lowest bit in which two keys differ, or 0.

    __device__ Extent of_warp() const { return {warp_max(best), warp_min(worst), warp_min(unit - 1) + 1}; }
  };

  Extent of_warps_[kSortWarps];
};

}  // namespace sparsemla::gpu::selection
