// Counts a team's items by code, and finds the code of the last wanted one. It lives in shared memory.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/registers.cuh"
#include "backends/cuda/top_k/coders.cuh"

namespace sparsemla::gpu::selection {

// The code of the last wanted item, or 0 if there are too few items.
struct Boundary {
  uint32_t code;
  int32_t above;         // The team's items with higher codes.
  int32_t above_before;  // Those of the lower ranks.
  int32_t inside;        // The team's items with this code.
  int32_t inside_before;
  int32_t inside_here;
  int32_t most_from;  // The most items that any one rank has from this code up.
};

class Tally {
 public:
  __device__ void open() { mailbox_.open(); }
  __device__ void close() { mailbox_.close(); }

  // A barrier separates it from both other calls.
  __device__ void clear() {
    if (threadIdx.x < kCodes) counts_[threadIdx.x] = 0;
  }

  // Code 0 need not be counted truly.
  __device__ void count(uint32_t code) { atomicAdd(&counts_[code], 1); }

  // Counts biased codes, with one instruction less than taking the bias off each.
  class Counter {
   public:
    __device__ explicit Counter(Tally& tally) : origin_(shared_address(tally.counts_) - kBytes * LinearCoder::kBias) {
      ptx::make_opaque(origin_);
    }

    __device__ void count(uint32_t biased_code) const { ptx::red_increment(origin_ + kBytes * biased_code); }

   private:
    static constexpr uint32_t kBytes = sizeof(uint32_t);
    SharedAddress origin_;
  };

  // For all threads of the team, with a team barrier between two calls. `items` is this block's number of them.
  __device__ Boundary find_boundary(const Cluster& team, int32_t items, int32_t wanted, uint32_t round) {
    __syncthreads();
    if (warp_index() < team.size) send_counts(team, items);
    mailbox_.await(team, team.size * sizeof(counts_), round);

    const uint32_t code = threadIdx.x / kEntryThreads;
    const auto* rows = at_least_ + threadIdx.x % kEntryThreads;
    const int ranks_left = team.size - static_cast<int>(threadIdx.x % kEntryThreads);
    int32_t at_least = 0;
#pragma unroll
    for (int step = 0; step < kMaxClusterSize; step += kEntryThreads) {
      if (step < ranks_left) at_least += rows[step][code];
    }
    const bool enough = sum_over_entry_threads(at_least) >= wanted;
    return describe(team, static_cast<uint32_t>(__syncthreads_count(enough && code > 0)) / kEntryThreads);
  }

 private:
  // Warp r tells rank r how many items this block has from each code up.
  __device__ void send_counts(const Cluster& team, int32_t items) {
    const uint4 counts = reinterpret_cast<const uint4*>(counts_)[lane_index()];
    const uint32_t from_x = warp_suffix_sum(counts.x + counts.y + counts.z + counts.w);
    const uint32_t from_y = from_x - counts.x;
    const uint32_t from_z = from_y - counts.y;
    const uint4 at_least{lane_index() == 0 ? static_cast<uint32_t>(items) : from_x, from_y, from_z, from_z - counts.z};
    mailbox_.send(team, warp_index(), reinterpret_cast<uint4*>(at_least_[team.rank]) + lane_index(), at_least);
  }

  __device__ Boundary describe(const Cluster& team, uint32_t code) const {
    const bool is_rank = lane_index() < team.size;
    const int32_t above = is_rank ? at_least_[lane_index()][code + 1] : 0;
    const int32_t inside = is_rank ? at_least_[lane_index()][code] - above : 0;
    const bool before = lane_index() < team.rank;
    return {.code = code,
            .above = warp_sum(above),
            .above_before = warp_sum(before ? above : 0),
            .inside = warp_sum(inside),
            .inside_before = warp_sum(before ? inside : 0),
            .inside_here = __shfl_sync(kAllLanes, inside, team.rank),
            .most_from = __reduce_max_sync(kAllLanes, above + inside)};
  }

  static_assert(kCodes == kEntriesAtOnce && kCodes == 4 * kWarpSize && kThreads / kWarpSize >= kMaxClusterSize);

  alignas(16) uint32_t counts_[kCodes];
  alignas(16) int32_t at_least_[kMaxClusterSize][kCodes + 8];  // Four ranks' rows lie in different banks.
  Mailbox mailbox_;
};

}  // namespace sparsemla::gpu::selection
