// Distributed shared memory, from Hopper on. The other cluster instructions come from cuda::ptx.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/shared_memory.cuh"
#include "core/portable.h"

namespace sparsemla::gpu::ptx {

// The same address in another CTA of the cluster.
__device__ __forceinline__ SharedAddress mapa(SharedAddress local, uint32_t rank) {
  SharedAddress mapped = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(local), "r"(rank));
  return mapped;
}

// Stores 8 or 16 bytes and reports them to an mbarrier. Unlike cuda::ptx::st_async it takes 32-bit addresses.
template <class T>
__device__ __forceinline__ void st_async(SharedAddress to, const T& value, SharedAddress mbarrier) {
  if constexpr (sizeof(T) == sizeof(uint64_t)) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                 :
                 : "r"(to), "l"(bits_as<uint64_t>(value)), "r"(mbarrier)
                 : "memory");
  } else {
    const auto words = bits_as<uint4>(value);
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
                 :
                 : "r"(to), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(mbarrier)
                 : "memory");
  }
}

// Releases this CTA's writes to its own shared memory to the cluster, and nothing else.
__device__ __forceinline__ void fence_release_own_shared() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

// An arrival that orders no memory access. Unlike that of cuda::ptx, the compiler moves none across it.
__device__ __forceinline__ void barrier_cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

}  // namespace sparsemla::gpu::ptx
