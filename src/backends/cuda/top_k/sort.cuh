// Sorts a row's results. `Output` has load(i), store(i, result), key(result) and precedes(a, b). The largest key comes
// first. Results with equal keys must be listed in the order of `precedes`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/top_k/bucket_sort.cuh"
#include "backends/cuda/top_k/plan.h"
#include "backends/cuda/top_k/radix_sort.cuh"

namespace sparsemla::gpu::selection {

// Sorts results in shared memory, by buckets if it can. It lives in shared memory too.
template <class Result, class Output>
class SharedSort {
 public:
  // For all threads of a team whose blocks all hold the same results.
  __device__ void run(Result* results, uint32_t count, const Cluster& team, const Output& output) {
    if (count == 0) return;
    Key keys[kOwnResults<Result>];
#pragma unroll
    for (uint32_t step = 0; step < kOwnResults<Result>; ++step) {
      keys[step] = output.key(results[min(step * kThreads + threadIdx.x, count - 1)]);
    }
    buckets_.clear();
    const KeyScale<Key> scale = survey_.scale_of(keys, output.key(results[0]));
    if (buckets_.run(results, count, keys, scale, team, output) || team.rank != 0) return;
    __syncthreads();
    radix_.run(results, count, scale, output);
  }

 private:
  using Key = typename Output::Key;

  union {
    KeySurvey<Key> survey_;  // It ends before the counters, which are cleared meanwhile.
    BucketSort<Result, Output> buckets_;
    RadixSort<Result, Output> radix_;
  };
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

  __device__ void add(const Cluster& team, int32_t place, const Result& result) const {
    if (shared_ == nullptr) return output_.store(place, result);
    team.shared_of(team.size - 1, shared_)[place] = result;
  }

  // For all threads of the team. Only the last rank needs the count. `spare` is kTileItems bytes of shared memory.
  __device__ void finish(const Cluster& team, uint32_t count, std::byte* spare) const {
    team.sync();
    if (!team.is_last()) return;
    if (shared_ == nullptr) return sort_in_place(output_, count);
    static_assert(sizeof(SharedSort<Result, Output>) <= kTileItems);
    reinterpret_cast<SharedSort<Result, Output>*>(spare)->run(shared_, count, Cluster{}, output_);
  }

 private:
  const Output& output_;
  Result* shared_;
};

}  // namespace sparsemla::gpu::selection
