// Barriers between the roles of one block.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/shared_memory.cuh"

namespace sparsemla::gpu {

// An mbarrier in shared memory. Its phase flips each time the expected number of arrivals is reached.
class PhaseBarrier {
 public:
  __device__ __forceinline__ SharedAddress address() const { return shared_address(&state_); }

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("{ .reg .b64 token; mbarrier.arrive.shared.b64 token, [%0]; }" ::"r"(address()) : "memory");
  }

  // One arrival for a whole warp, after all that its lanes have read and written. racecheck sees only lane 0's.
  __device__ __forceinline__ void arrive_for_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }

  // Keeps the phase open until this thread's earlier copy_async calls have landed. It counts as no arrival.
  __device__ __forceinline__ void hold_for_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Returns once the phase of this parity is over. A new barrier is in phase 0, and lets parity 1 pass.
  __device__ __forceinline__ void wait(uint32_t parity) const {
#if __CUDA_ARCH__ >= 900
#define SPARSEMLA_MBARRIER_POLL "mbarrier.try_wait"
#else
#define SPARSEMLA_MBARRIER_POLL "mbarrier.test_wait"
#endif
    asm volatile("{ .reg .pred over; again: " SPARSEMLA_MBARRIER_POLL
                 ".parity.shared.b64 over, [%0], %1; @!over bra again; }" ::"r"(address()),
                 "r"(parity)
                 : "memory");
#undef SPARSEMLA_MBARRIER_POLL
  }

 private:
  uint64_t state_;
};

// One role's place in a ring of buffers.
struct RingPosition {
  uint32_t stage = 0;
  uint32_t lap_parity = 0;

  __device__ __forceinline__ void advance(uint32_t stages) {
    if (++stage == stages) {
      stage = 0;
      lap_parity ^= 1;
    }
  }
};

// A producer awaits a free stage and arrives on `filled`; consumers await a filled one and arrive on `freed`.
template <int kMaxStages>
struct RingBarriers {
  PhaseBarrier filled[kMaxStages];
  PhaseBarrier freed[kMaxStages];

  // By one thread, before a block-wide barrier.
  __device__ __forceinline__ void init(int producer_arrivals, int consumer_arrivals) {
    for (int stage = 0; stage < kMaxStages; ++stage) {
      filled[stage].init(producer_arrivals);
      freed[stage].init(consumer_arrivals);
    }
  }

  __device__ __forceinline__ void await_free(RingPosition at) const { freed[at.stage].wait(at.lap_parity ^ 1); }
  __device__ __forceinline__ void await_filled(RingPosition at) const { filled[at.stage].wait(at.lap_parity); }
};

// A hardware barrier for some of a block's warps. Id 0 is __syncthreads; ids go up to 15. Sets of warps that
// run the same code tell their barriers apart by `set`, which is added to the id.
template <int kId, int kThreads>
struct NamedBarrier {
  __device__ __forceinline__ static void sync(int set = 0) {
    asm volatile("bar.sync %0, %1;" ::"r"(kId + set), "n"(kThreads) : "memory");
  }

  __device__ __forceinline__ static void arrive() {
    asm volatile("bar.arrive %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
  }

  // Synchronises, and tells every thread whether any of them passed true.
  __device__ __forceinline__ static bool sync_any(bool condition, int set = 0) {
    uint32_t any = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"(static_cast<uint32_t>(condition)), "r"(kId + set), "n"(kThreads)
                 : "memory");
    return any != 0;
  }
};

}  // namespace sparsemla::gpu
