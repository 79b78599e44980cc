// Exact ranking of up to about a thousand entries in shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/cuda/primitives/rank.cuh"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/top_k/plan.h"

namespace sparsemla::gpu::top_k {

// A key in the high bits and a 31-bit index, inverted, in the low bits, so no two entries are equal and the lower index
// wins a tie. 0 stands for no entry. The top bit stays clear, so the sign of a difference compares two entries.
template <class Key>
using EntryOf = std::conditional_t<sizeof(Key) == 4, uint64_t, __uint128_t>;

template <class Key>
__device__ __forceinline__ EntryOf<Key> make_entry(Key key, int32_t index) {
  return EntryOf<Key>{key} << 31 | static_cast<uint32_t>(INT32_MAX - index);
}

template <class Entry>
__device__ __forceinline__ int32_t index_of(Entry entry) {
  return static_cast<int32_t>(~entry & INT32_MAX);
}

// The smallest entry that may be selected.
template <class Order>
inline constexpr auto kLowestEntry = EntryOf<typename Order::Key>{Order::kLowestEligible} << 31 | 1;

// The entries that a CTA ranks at once by comparing all pairs, and the most that it ranks that way.
inline constexpr int kEntriesAtOnce = kThreads / kRankLanes;
inline constexpr int kMaxRanked = 256;

// Quickselect with 32 pivots a round: it ranks the pivots by counting, and keeps the entries between the two that
// enclose the wanted rank. It lives in shared memory.
template <class Entry>
class Quickselect {
 public:
  static constexpr int kOwn = 16 / sizeof(Entry);
  static constexpr int kCapacity = kOwn * kThreads;

  __device__ Entry* entries() { return entries_; }

  // A barrier separates it from `take_largest`.
  __device__ void clear() {
    if (threadIdx.x < kWarpSize) larger_[threadIdx.x] = 0;
  }

  // For all threads of a CTA. Calls `take(entry)` in one thread for each of the `wanted` largest of `count` distinct
  // entries, unless it is below `lowest`, which is above 0. A barrier comes before those calls.
  template <class Take>
  __device__ void take_largest(uint32_t count, uint32_t wanted, Entry lowest, const Take& take) {
    Entry own[kOwn];
#pragma unroll
    for (int step = 0; step < kOwn; ++step) {
      own[step] = step * kThreads + threadIdx.x < count ? entries_[step * kThreads + threadIdx.x] : 0;
    }
    if (wanted < count) {
      const Entry last = entry_of_rank(own, count, wanted - 1);
      lowest = last > lowest ? last : lowest;
    } else {
      __syncthreads();
    }
#pragma unroll
    for (const Entry entry : own) {
      if (entry >= lowest) take(entry);
    }
  }

 private:
  static constexpr uint32_t kWarps = kThreads / kWarpSize;

  __device__ Entry entry_of_rank(const Entry (&own)[kOwn], uint32_t count, uint32_t rank) {
    // The entries that are left lie strictly between these.
    Entry ceiling = ~Entry{0};
    Entry floor = 0;
    uint32_t earlier_rounds = 0;  // What this lane's counter held before this round.
#pragma unroll 1
    for (;;) {
      const Entry pivot = entries_[lane_index() * count / kWarpSize];
      if (warp_index() == 0) pivots_[lane_index()] = pivot;
      if (threadIdx.x == 0) left_ = 0;
      atomicAdd(&larger_[lane_index()], count_larger(pivot, count));
      __syncthreads();
      const uint32_t pivot_rank = larger_[lane_index()] - earlier_rounds;
      earlier_rounds += pivot_rank;

      // Finds the nearest pivot on each side. A label holds a pivot's rank plus one in its high bits and its lane in
      // the low five.
      const uint32_t label = (pivot_rank + 1) * kWarpSize + lane_index();
      const uint32_t above = warp_max(pivot_rank <= rank ? label : 0);
      const uint32_t below = warp_min(pivot_rank > rank ? label : (count + 1) * kWarpSize);
      const uint32_t passed = above / kWarpSize;
      if (passed > 0) ceiling = pivots_[above % kWarpSize];
      if (passed > rank) return ceiling;
      if (below / kWarpSize <= count) floor = pivots_[below % kWarpSize];
      rank -= passed;
      count = below / kWarpSize - 1 - passed;
#pragma unroll
      for (const Entry entry : own) {
        if (floor < entry && entry < ceiling) entries_[atomicAdd(&left_, 1)] = entry;
      }
      __syncthreads();
    }
  }

  // Among this warp's slice of the entries.
  __device__ uint32_t count_larger(Entry pivot, uint32_t count) const {
    constexpr uint32_t kAtOnce = 4;
    uint32_t larger = 0;
#pragma unroll 1
    for (uint32_t first = warp_index() * kAtOnce; first < count; first += kWarps * kAtOnce) {
#pragma unroll
      for (uint32_t step = 0; step < kAtOnce; ++step) {
        const Entry other = entries_[first + step];
        larger += (other > pivot) & (first + step < count) ? 1 : 0;
      }
    }
    return larger;
  }

  alignas(16) Entry entries_[kCapacity];
  Entry pivots_[kWarpSize];
  uint32_t larger_[kWarpSize];
  uint32_t left_;
};

}  // namespace sparsemla::gpu::top_k
