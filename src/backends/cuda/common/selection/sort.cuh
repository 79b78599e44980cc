// Sorts a row's results within one thread block. `Entries` has load(i), store(i, entry) and precedes(a, b).
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/common/team.cuh"

namespace sparsemla::gpu::selection {

template <class Result, class Output>
struct SharedEntries {
  Result* entries;
  const Output& output;

  __device__ Result load(uint32_t place) const { return entries[place]; }
  __device__ void store(uint32_t place, const Result& entry) const { entries[place] = entry; }
  __device__ bool precedes(const Result& a, const Result& b) const { return output.precedes(a, b); }
};

// A bitonic network in which every exchange moves the better entry forward, so that `count` may be any number.
template <class Entries>
__device__ void sort_in_place(const Entries& entries, uint32_t count) {
  for (uint32_t half = 1; half < count; half *= 2) {
    for (uint32_t distance = half; distance > 0; distance /= 2) {
      const uint32_t flip = distance == half ? 2 * half - 1 : distance;
#pragma unroll 1
      for (uint32_t pair = threadIdx.x;; pair += blockDim.x) {
        const uint32_t front = pair + (pair & -distance);
        if (front >= count) break;
        const uint32_t back = front ^ flip;
        if (back >= count) continue;
        const auto first = entries.load(front);
        const auto second = entries.load(back);
        if (!entries.precedes(second, first)) continue;
        entries.store(front, second);
        entries.store(back, first);
      }
      __syncthreads();
    }
  }
}

// Takes a team's results in any order and leaves them sorted in `output`, which is also an `Entries`.
template <class Result, class Output>
class Sorter {
 public:
  // Without shared memory, results go straight to the output.
  __device__ Sorter(const Output& output, std::byte* shared)
      : output_(output), shared_(reinterpret_cast<Result*>(shared)) {}

  __device__ void add(const Team& team, int32_t place, const Result& entry) const {
    if (shared_ == nullptr) return output_.store(place, entry);
    team.shared_of(team.size - 1, shared_)[place] = entry;
  }

  // For all threads of the team. Only the last rank needs the count.
  __device__ void finish(const Team& team, uint32_t count) const {
    team.sync();
    if (!team.is_last()) return;
    if (shared_ == nullptr) return sort_in_place(output_, count);
    sort_in_place(SharedEntries<Result, Output>{shared_, output_}, count);
#pragma unroll 1
    for (uint32_t place = threadIdx.x; place < count; place += blockDim.x) output_.store(place, shared_[place]);
  }

 private:
  const Output& output_;
  Result* shared_;
};

}  // namespace sparsemla::gpu::selection
