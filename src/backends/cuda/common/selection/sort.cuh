// Sorts a row's results within one thread block. `Output` has load(i), store(i, result) and precedes(a, b).
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/common/selection/plan.h"
#include "backends/cuda/common/team.cuh"

namespace sparsemla::gpu::selection {

// A merge sort in shared memory. Each thread makes kOwn consecutive results of each round in its registers.
template <int kOwn, class Result, class Output>
class MergeSort {
 public:
  __device__ MergeSort(Result* results, int32_t count, const Output& output)
      : results_(results), count_(count), first_(static_cast<int32_t>(threadIdx.x) * kOwn), output_(output) {}

  __device__ void run() {
    if (first_ < count_) sort_own();
#pragma unroll 1
    for (int32_t length = kOwn;; length *= 2) {
#pragma unroll
      for (int index = 0; index < kOwn; ++index) {
        if (first_ + index < count_) results_[first_ + index] = own_[index];
      }
      __syncthreads();
      if (length >= count_) return;
      if (first_ < count_) merge_own(length);
      __syncthreads();
    }
  }

 private:
  __device__ Result at(int32_t place) const { return results_[min(place, count_ - 1)]; }

  __device__ void sort_own() {
#pragma unroll
    for (int index = 0; index < kOwn; ++index)
      own_[index] = results_[first_ + index < count_ ? first_ + index : first_];
#pragma unroll
    for (int round = 0; round < kOwn; ++round) {
#pragma unroll
      for (int back = 1 + round % 2; back < kOwn; back += 2) {
        const Result front = own_[back - 1];
        const bool swaps = first_ + back < count_ && output_.precedes(own_[back], front);
        own_[back - 1] = swaps ? own_[back] : front;
        own_[back] = swaps ? front : own_[back];
      }
    }
  }

  // Finds how many of the results before this thread's come from the left of two sorted runs, and merges from there.
  __device__ void merge_own(int32_t length) {
    const int32_t begin = first_ & -(2 * length);
    const int32_t middle = min(begin + length, count_);
    const int32_t end = min(middle + length, count_);
    int32_t left = max(begin, first_ - (end - middle));
    for (int32_t limit = min(first_, middle); left < limit;) {
      const int32_t probe = (left + limit) >> 1;
      if (output_.precedes(results_[middle + first_ - probe - 1], results_[probe])) {
        limit = probe;
      } else {
        left = probe + 1;
      }
    }
    int32_t right = middle + first_ - left;
#pragma unroll
    for (Result& result : own_) {
      const Result from_left = at(left);
      const Result from_right = at(right);
      const bool takes_right = (right < end) & ((left >= middle) | output_.precedes(from_right, from_left));
      result = takes_right ? from_right : from_left;
      right += takes_right ? 1 : 0;
      left += takes_right ? 0 : 1;
    }
  }

  Result own_[kOwn] = {};
  Result* results_;
  int32_t count_;
  int32_t first_;
  const Output& output_;
};

// For results that no shared memory holds: a bitonic network, which needs no second buffer. Every exchange moves the
// better result forward, so `count` may be any number.
template <class Output>
__device__ void sort_in_place(const Output& output, uint32_t count) {
  for (uint32_t half = 1; half < count; half *= 2) {
    for (uint32_t distance = half; distance > 0; distance /= 2) {
      const uint32_t flip = distance == half ? 2 * half - 1 : distance;
#pragma unroll 1
      for (uint32_t pair = threadIdx.x;; pair += kThreads) {
        const uint32_t front = pair + (pair & -distance);
        if (front >= count) break;
        const uint32_t back = front ^ flip;
        if (back >= count) continue;
        const auto first = output.load(front);
        const auto second = output.load(back);
        if (!output.precedes(second, first)) continue;
        output.store(front, second);
        output.store(back, first);
      }
      __syncthreads();
    }
  }
}

// Takes a team's results in any order and leaves them sorted in `output`.
template <class Result, class Output>
class Sorter {
 public:
  // Without shared memory, results go straight to the output.
  __device__ Sorter(const Output& output, std::byte* shared)
      : output_(output), shared_(reinterpret_cast<Result*>(shared)) {}

  __device__ void add(const Team& team, int32_t place, const Result& result) const {
    if (shared_ == nullptr) return output_.store(place, result);
    team.shared_of(team.size - 1, shared_)[place] = result;
  }

  // For all threads of the team. Only the last rank needs the count.
  __device__ void finish(const Team& team, uint32_t count) const {
    team.sync();
    if (!team.is_last()) return;
    if (shared_ == nullptr) return sort_in_place(output_, count);
    if (count <= 4 * kThreads) {
      MergeSort<4, Result, Output>(shared_, count, output_).run();
    } else if constexpr (kSortBytes / sizeof(Result) > 4 * kThreads) {
      MergeSort<kSortBytes / sizeof(Result) / kThreads, Result, Output>(shared_, count, output_).run();
    }
#pragma unroll 1
    for (uint32_t place = threadIdx.x; place < count; place += kThreads) output_.store(place, shared_[place]);
  }

 private:
  const Output& output_;
  Result* shared_;
};

}  // namespace sparsemla::gpu::selection
