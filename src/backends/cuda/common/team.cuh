// The thread blocks that work on one row: a cluster on Hopper, or one block alone on any GPU.
#pragma once

#include <cstdint>

#include "backends/cuda/common/barriers.cuh"
#include "backends/cuda/common/warp.cuh"

namespace sparsemla::gpu {

inline constexpr int kMaxTeamSize = 16;

struct Team {
  int rank = 0;
  int size = 1;

  // The cluster of the calling block. A launch without clusters gives teams of one.
  __device__ static Team of_cluster() {
#if __CUDA_ARCH__ >= 900
    return {static_cast<int>(__clusterRelativeBlockRank()), static_cast<int>(__clusterSizeInBlocks())};
#else
    return {};
#endif
  }

  __device__ bool alone() const {
#if __CUDA_ARCH__ >= 900
    return size == 1;
#else
    return true;
#endif
  }

  // Which of the launch's teams this is. The size is a power of two.
  __device__ int32_t index() const { return static_cast<int32_t>(blockIdx.x >> (31 - __clz(size))); }

  __device__ bool is_last() const { return rank == size - 1; }

  // A barrier for all threads of the team that also orders their accesses to shared and global memory.
  __device__ void sync() const {
    if (alone()) return __syncthreads();
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory");
#endif
  }

  // A cheaper barrier, for blocks that write only their own shared memory and read that of the others.
  __device__ void sync_shared() const {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    if (alone()) return __syncthreads();
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    asm volatile("barrier.cluster.arrive.relaxed;\n\tbarrier.cluster.wait;" ::: "memory");
#else
    sync();
#endif
  }

  // The same place in another block's shared memory. That block must have started, and must not have exited.
  template <class T>
  __device__ T* shared_of([[maybe_unused]] int other_rank, T* local) const {
#if __CUDA_ARCH__ >= 900
    if (!alone()) return static_cast<T*>(__cluster_map_shared_rank(local, other_rank));
#endif
    return local;
  }
};

// Shared memory through which one warp of each block gives 8 bytes a lane to all blocks of the team. That takes one
// trip across the cluster, where a barrier and a remote read take three. No block can get two rounds ahead of
// another, so two sets of slots are enough.
class Mailbox {
 public:
  using Slots = uint2[kMaxTeamSize][kWarpSize];

  // All threads of the team call this first. It is also a barrier for each block.
  __device__ void open([[maybe_unused]] const Team& team) {
#if __CUDA_ARCH__ >= 900
    if (!team.alone()) {
      if (threadIdx.x < 2) {
        arrivals_[threadIdx.x].init(1);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
      }
      __syncwarp();
      asm volatile("barrier.cluster.arrive.relaxed;\n\tbarrier.cluster.wait;" ::: "memory");
    }
#endif
    __syncthreads();
  }

  // For a whole warp. Rounds count up from 0. Returns what each rank and lane gave.
  __device__ const Slots& all_gather(const Team& team, uint32_t round, uint2 mine) {
    Slots& slots = slots_[round % 2];
    if (team.alone()) {
      slots[0][lane_index()] = mine;
      __syncwarp();
      return slots;
    }
#if __CUDA_ARCH__ >= 900
    const uint32_t arrival = arrivals_[round % 2].address();
    const uint32_t slot = shared_address(&slots[team.rank][lane_index()]);
    __syncwarp();
#pragma unroll 2
    for (int rank = 0; rank < team.size; ++rank) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];"
                   :
                   : "r"(remote(slot, rank)), "r"(mine.x), "r"(mine.y), "r"(remote(arrival, rank))
                   : "memory");
    }
    if (lane_index() == 0) {
      const uint32_t bytes = team.size * sizeof(slots[0]);
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(arrival), "r"(bytes) : "memory");
    }
    arrivals_[round % 2].wait(round / 2 % 2);
    __syncwarp();
#endif
    return slots;
  }

 private:
#if __CUDA_ARCH__ >= 900
  __device__ static uint32_t remote(uint32_t local, int rank) {
    uint32_t mapped = 0;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(local), "r"(rank));
    return mapped;
  }
#endif

  Slots slots_[2];
  PhaseBarrier arrivals_[2];
};

}  // namespace sparsemla::gpu
