// Ranks a few hundred entries in shared memory by counting, which takes no barrier.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/top_k/plan.h"

namespace sparsemla::gpu::selection {

// A key above a 31-bit number that breaks ties, so that no two entries are equal. 0 stands for no entry. The top bit
// stays clear, so the sign of a difference compares two entries.
template <class Key>
using EntryOf = std::conditional_t<sizeof(Key) == 4, uint64_t, __uint128_t>;

template <class Key>
__device__ __forceinline__ EntryOf<Key> make_entry(Key key, int32_t number) {
  return EntryOf<Key>{key} << 31 | static_cast<uint32_t>(INT32_MAX - number);
}

template <class Entry>
__device__ __forceinline__ int32_t number_of(Entry entry) {
  return static_cast<int32_t>(~entry & INT32_MAX);
}

// The least entry that competes.
template <class Order>
inline constexpr auto kLowestEntry = EntryOf<typename Order::Key>{Order::kLowestCompeting} << 31 | 1;

// Four neighbouring threads share an entry.
inline constexpr int kEntryThreads = 4;
inline constexpr int kEntriesAtOnce = kThreads / kEntryThreads;
inline constexpr int kMaxRanked = 256;

__device__ __forceinline__ int32_t sum_over_entry_threads(int32_t value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

template <class Entry>
__device__ __forceinline__ void count_if_larger(Entry other, Entry mine, int32_t& larger) {
  larger += static_cast<int32_t>((mine - other) >> (8 * sizeof(Entry) - 1));
}

// The entries of float keys are never NaNs, so they may be held as doubles. Hopper compares those in one instruction.
__device__ __forceinline__ void count_if_larger(double other, double mine, int32_t& larger) {
#if __CUDA_ARCH__ == 900
  ptx::increment_if_greater(other, mine, larger);
#else
  count_if_larger(bits_as<uint64_t>(other), bits_as<uint64_t>(mine), larger);
#endif
}

// Calls `take(rank, entry)` for each entry in one thread. The largest has rank 0.
template <class Entry, class Take>
__device__ void rank_entries(const Entry* entries, uint32_t count, const Take& take) {
  constexpr uint32_t kWarpEntries = kWarpSize / kEntryThreads;
#pragma unroll 1
  for (uint32_t place = threadIdx.x / kEntryThreads; (place & -kWarpEntries) < count; place += kEntriesAtOnce) {
    const Entry mine = entries[min(place, count - 1)];
    int32_t larger = 0;
    // In batches, whose loads do not wait for each other.
    constexpr int kBatch = 8;
    const Entry* next = entries + threadIdx.x % kEntryThreads;
    int32_t left = count;
#pragma unroll 1
    for (; left >= kBatch * kEntryThreads; left -= kBatch * kEntryThreads, next += kBatch * kEntryThreads) {
#pragma unroll
      for (int step = 0; step < kBatch; ++step) count_if_larger(next[step * kEntryThreads], mine, larger);
    }
    left -= threadIdx.x % kEntryThreads;
#pragma unroll
    for (int step = 0; step < kBatch * kEntryThreads; step += kEntryThreads) {
      count_if_larger(step < left ? next[step] : 0, mine, larger);
    }
    const int32_t rank = sum_over_entry_threads(larger);
    if (threadIdx.x % kEntryThreads == 0 && place < count) take(rank, mine);
  }
}

}  // namespace sparsemla::gpu::selection
