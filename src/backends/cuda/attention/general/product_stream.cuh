// A run of MMAs whose rows pass through registers. A *step* is 32 terms of their accumulators.
#pragma once

#include "backends/cuda/attention/general/config.cuh"

namespace sparsemla::gpu::attention {

struct Nothing {
  __device__ void operator()() const {}
};

// `read(step)` starts a step's loads, some steps early since shared memory is slow to answer while the tensor cores
// read it. `prepare(step, what was read)` makes its fragments, and `multiply(step, fragments)` starts its MMA.
// `meanwhile()` runs while the first loads are on their way.
template <class Config, int kSteps, MmaSchedule kSchedule, class Read, class Prepare, class Multiply,
          class Meanwhile = Nothing>
__device__ __forceinline__ void pipeline_mmas(const Read& read, const Prepare& prepare, const Multiply& multiply,
                                              const Meanwhile& meanwhile = {}) {
  constexpr int kBatch = kSchedule.batch;
  constexpr int kAhead = kSchedule.ahead;
  static_assert(kSteps % kBatch == 0 && kAhead >= kBatch);
  decltype(read(0)) loaded[kSteps];
#pragma unroll
  for (int step = 0; step < min_of(kAhead, kSteps); ++step) loaded[step] = read(step);
  meanwhile();
#pragma unroll
  for (int first = 0; first < kSteps; first += kBatch) {
    FragmentA rows[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) rows[i] = prepare(first + i, loaded[first + i]);
#pragma unroll
    for (int step = first + kAhead; step < min_of(first + kAhead + kBatch, kSteps); ++step) loaded[step] = read(step);
    Config::Traits::begin_batch();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) multiply(first + i, rows[i]);
    Config::Traits::commit_batch();
  }
}

}  // namespace sparsemla::gpu::attention
