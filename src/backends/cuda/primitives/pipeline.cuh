// A ring of shared-memory stages between a producer and its consumers.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/barrier.cuh"

namespace sparsemla::gpu {

// One warp role's position in the ring.
struct PipelineState {
  uint32_t stage = 0;
  uint32_t phase = 0;

  __device__ __forceinline__ void advance(uint32_t stages) {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

// The producer acquires an empty stage and arrives on `full`. Consumers wait for it and arrive on `empty`.
template <int kMaxStages>
struct Pipeline {
  Mbarrier full[kMaxStages];
  Mbarrier empty[kMaxStages];

  // By one thread, before a CTA-wide barrier.
  __device__ __forceinline__ void init(int producer_arrivals, int consumer_arrivals) {
    for (int stage = 0; stage < kMaxStages; ++stage) {
      full[stage].init(producer_arrivals);
      empty[stage].init(consumer_arrivals);
    }
  }

  __device__ __forceinline__ void producer_acquire(PipelineState at) const { empty[at.stage].wait(at.phase ^ 1); }
  __device__ __forceinline__ void consumer_wait(PipelineState at) const { full[at.stage].wait(at.phase); }
};

}  // namespace sparsemla::gpu
