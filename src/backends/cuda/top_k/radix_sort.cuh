// A stable radix sort of a block's results in shared memory. Its time depends only on their number and the keys' range.
#pragma once

#include <cstdint>

#include "backends/cuda/top_k/compaction.cuh"
#include "backends/cuda/top_k/sort_keys.cuh"

namespace sparsemla::gpu::selection {

// It lives in shared memory.
template <class Result, class Output>
class RadixSort {
 public:
  using Key = typename Output::Key;

  __device__ void run(Result* results, uint32_t count, const KeyScale<Key>& scale, const Output& output) {
#pragma unroll 1
    for (int shift = 0; shift < scale.bits; shift += kDigitBits) {
      sort_by(results, count, [&](const Result& result) {
        return static_cast<uint32_t>(scale.depth(output.key(result)) >> shift) % kDigits;
      });
    }
#pragma unroll 2
    for (uint32_t place = threadIdx.x; place < count; place += kThreads) output.store(place, results[place]);
  }

 private:
  static constexpr int kOwn = kOwnResults<Result>;
  static constexpr int kDigitBits = 8;
  static constexpr uint32_t kDigits = 1 << kDigitBits;
  static constexpr int kDigitThreads = kThreads / kDigits;
  static constexpr int kScannedWarps = kSortWarps / kDigitThreads;

  // Each warp takes a run of the results. Places past the end get the last digit, so they stay past the end.
  template <class DigitOf>
  __device__ void sort_by(Result* results, uint32_t count, const DigitOf& digit_of) {
    const uint32_t steps = (count + kThreads - 1) / kThreads;
    const uint32_t first = warp_index() * steps * kWarpSize + lane_index();
    uint32_t* counts = counts_[warp_index()];
#pragma unroll
    for (uint32_t digit = 0; digit < kDigits; digit += kWarpSize) counts[digit + lane_index()] = 0;

    Result own[kOwn] = {};
    uint32_t seats[kOwn] = {};  // A result's rank among the warp's with its digit, above that digit.
#pragma unroll
    for (uint32_t step = 0; step < kOwn; ++step) {
      if (step >= steps) break;
      const bool present = static_cast<int32_t>(step * kWarpSize) < static_cast<int32_t>(count - first);
      own[step] = present ? (results + first)[step * kWarpSize] : Result{};
      const uint32_t digit = present ? digit_of(own[step]) : kDigits - 1;
      seats[step] = count_in_lane_order(counts, digit) * kDigits + digit;
    }
    __syncthreads();
    find_starts();
#pragma unroll
    for (uint32_t step = 0; step < kOwn; ++step) {
      if (step >= steps) break;
      const uint32_t place = counts[seats[step] % kDigits] + seats[step] / kDigits;
      if (place < count) results[place] = own[step];
    }
    __syncthreads();
  }

  // As if each lane in turn returned `counts[digit]++`.
  __device__ static uint32_t count_in_lane_order(uint32_t* counts, uint32_t digit) {
    uint32_t peers = kAllLanes;
#pragma unroll
    for (int bit = 0; bit < kDigitBits; ++bit) {
      const bool set = (digit & 1U << bit) != 0;
      const uint32_t lanes = __ballot_sync(kAllLanes, set);
      peers &= set ? lanes : ~lanes;
    }
    __syncwarp();
    const uint32_t rank = counts[digit] + __popc(peers & ((1U << lane_index()) - 1));
    __syncwarp();
    if (peers >> lane_index() == 1) counts[digit] = rank + 1;
    return rank;
  }

  // Turns the counts into first places: by digit, and within a digit by warp.
  __device__ void find_starts() {
    auto* rows = counts_ + threadIdx.x % kDigitThreads * kScannedWarps;
    const uint32_t digit = threadIdx.x / kDigitThreads;
    uint32_t before[kScannedWarps];
    uint32_t sum = 0;
#pragma unroll
    for (int row = 0; row < kScannedWarps; ++row) {
      before[row] = sum;
      sum += rows[row][digit];
    }
    int32_t total = 0;
    const int32_t start = scan_.before(static_cast<int32_t>(sum), total);
#pragma unroll
    for (int row = 0; row < kScannedWarps; ++row) rows[row][digit] = start + before[row];
    __syncthreads();
  }

  // The padding puts the threads that scan one digit on different banks.
  uint32_t counts_[kSortWarps][kDigits + kWarpSize / kSortWarps];
  BlockScan scan_;
};

}  // namespace sparsemla::gpu::selection
