// The thread blocks that work on one row: a cluster on Hopper, or one block alone on any GPU.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/primitives/warp.cuh"
#include "core/portable.h"

namespace sparsemla::gpu {

inline constexpr int kMaxTeamSize = kMaxClusterSize;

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

  // The halves of a barrier after which the blocks may use the mailboxes that the others opened before it. It orders
  // nothing else.
  __device__ void announce_start() const {
#if __CUDA_ARCH__ >= 900
    if (!alone()) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  __device__ void await_start() const {
#if __CUDA_ARCH__ >= 900
    if (!alone()) asm volatile("barrier.cluster.wait;" ::: "memory");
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

// Lets the blocks of a team write to each other's shared memory with one trip across the cluster and no fence, where
// a barrier and a remote read take three trips. It lives in shared memory. A team barrier separates two rounds.
class Mailbox {
 public:
  // By one thread, before a team barrier.
  __device__ void open() {
#if __CUDA_ARCH__ >= 900
    arrivals_.init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
  }

  // By one thread, once all are done with it, if its memory is to be used for something else.
  __device__ void close() {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(arrivals_.address()) : "memory");
#endif
  }

  // Writes 8 or 16 bytes to a rank's copy of `place`.
  template <class T>
  __device__ void send(const Team& team, [[maybe_unused]] uint32_t rank, T* place, const T& value) {
    if (team.alone()) {
      *place = value;
      return;
    }
#if __CUDA_ARCH__ >= 900
    const uint32_t to = remote(shared_address(place), rank);
    const uint32_t arrivals = remote(arrivals_.address(), rank);
    if constexpr (sizeof(T) == sizeof(uint64_t)) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                   :
                   : "r"(to), "l"(bits_as<uint64_t>(value)), "r"(arrivals)
                   : "memory");
    } else {
      const auto words = bits_as<uint4>(value);
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
                   :
                   : "r"(to), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(arrivals)
                   : "memory");
    }
#endif
  }

  // For all threads of a block: returns once the `bytes` of this round have come. Rounds count up from 0.
  __device__ void await(const Team& team, [[maybe_unused]] uint32_t bytes, [[maybe_unused]] uint32_t round) {
    if (team.alone()) return __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == blockDim.x - 1) expect(bytes);
    arrivals_.wait(round % 2);
#endif
  }

  // For a single round that only some threads await: one thread says how many bytes it has, at any time after `open`.
  __device__ void expect([[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(arrivals_.address()), "r"(bytes)
                 : "memory");
#endif
  }

  __device__ void await_expected() const { arrivals_.wait(0); }

 private:
#if __CUDA_ARCH__ >= 900
  __device__ static uint32_t remote(uint32_t local, uint32_t rank) {
    uint32_t mapped = 0;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(local), "r"(rank));
    return mapped;
  }
#endif

  PhaseBarrier arrivals_;
};

}  // namespace sparsemla::gpu
