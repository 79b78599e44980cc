// The few best of many entries, sorted, by one thread block. The entries are dealt out to 128 hands. The k-th best of
// the hands' leaders is a bar that at least k entries reach and, usually, few more. Those are ranked by counting.
#pragma once

#include <cstdint>

#include "backends/cuda/top_k/ranking.cuh"
#include "backends/cuda/top_k/top_k_plan.h"

namespace sparsemla::gpu::selection {

using Entry = EntryOf<uint32_t>;

// It lives in shared memory.
class Shortlist {
 public:
  // Of `entry_of(0)` to `entry_of(count - 1)`, writes the `wanted` largest that reach `lowest` to `best` and returns
  // how many there are. `entry_of` must give 0 from `count` on. Each thread keeps kHeld entries in registers.
  // `lowest_is_bar` says that few are likely to reach `lowest`, which is then tried first.
  template <int kHeld, class EntryAt>
  __device__ int32_t pick(int32_t count, int32_t wanted, Entry lowest, bool lowest_is_bar, const EntryAt& entry_of,
                          Entry* best) {
    // Neighbours go to different hands, so that a sorted or clustered row sets a high bar too.
    const auto first = static_cast<int32_t>(threadIdx.x % kEntryThreads * kHands + threadIdx.x / kEntryThreads);
    Entry held[kHeld];
#pragma unroll
    for (int step = 0; step < kHeld; ++step) held[step] = entry_of(first + step * kThreads);
    const auto for_each_entry = [&](const auto& visit) {
#pragma unroll
      for (const Entry entry : held) visit(entry);
#pragma unroll 4
      for (int32_t item = first + kHeld * kThreads; item < count; item += kThreads) {
        visit(entry_of(item));
      }
    };

    if (lowest_is_bar) start(lowest);
    // If too many reach a bar, the k-th best of those that fitted is a higher one.
    for (int attempt = lowest_is_bar ? 0 : 1;; ++attempt) {
      if (attempt == 1) {
        Entry leader = 0;
        for_each_entry([&](Entry entry) { leader = max(leader, entry); });
        list_leader(leader);
        start(lowest);
      }
      if (attempt > 0) raise_bar(attempt == 1 ? kHands : kMaxRanked, wanted);
      const Entry bar = bar_;
      for_each_entry([&](Entry entry) {
        if (entry < bar) return;
        const uint32_t place = atomicAdd(&reached_, 1);
        if (place < kMaxRanked) list_[place] = entry;
      });
      __syncthreads();
      if (reached_ <= kMaxRanked) break;
      __syncthreads();
    }
    const uint32_t reached = reached_;
    rank_entries(list_, reached, [&](int32_t rank, Entry entry) {
      if (rank < wanted) best[rank] = entry;
    });
    __syncthreads();
    return min(static_cast<int32_t>(reached), wanted);
  }

 private:
  static constexpr uint32_t kHands = kEntriesAtOnce;
  static_assert(kMaxSmallK < kHands);

  __device__ void list_leader(Entry leader) {
    leader = max(leader, __shfl_xor_sync(kAllLanes, leader, 1));
    leader = max(leader, __shfl_xor_sync(kAllLanes, leader, 2));
    if (threadIdx.x % kEntryThreads == 0) list_[threadIdx.x / kEntryThreads] = leader;
  }

  __device__ void start(Entry bar) {
    if (threadIdx.x == 0) {
      bar_ = bar;
      reached_ = 0;
    }
    __syncthreads();
  }

  __device__ void raise_bar(uint32_t listed, int32_t wanted) {
    if (threadIdx.x == 0) reached_ = 0;
    rank_entries(list_, listed, [&](int32_t rank, Entry entry) {
      if (rank == wanted - 1 && entry != 0 && entry > bar_) bar_ = entry;
    });
    __syncthreads();
  }

  Entry list_[kMaxRanked];
  Entry bar_;
  uint32_t reached_;
};

}  // namespace sparsemla::gpu::selection
