// What the two writers of scores share.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/sm90/columns.h"
#include "backends/cuda/index_scores/sm90/storage.cuh"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/ptx/registers.cuh"

namespace sparsemla::gpu::sm90::scores {

// A warp has one block of a tile's keys, and a quad two of those, this far apart.
inline constexpr int kKeyDistance = 8;

__device__ __forceinline__ uint32_t own_block() { return threadIdx.x % kWarpgroupThreads / gpu::kWarpSize; }

__device__ __forceinline__ uint32_t first_key_of_quad() {
  return own_block() * gpu::kScoreBlock + gpu::lane_index() / kQuadLanes;
}

// What a lane keeps of a tile once its stage is freed. The default lies past every row's end.
template <int kKeys>
struct LaneKeys {
  uint32_t column = 1U << 31;  // Of the first key.
  uint32_t present = 0;        // A bit for each key of the block.
  float scales[kKeys] = {};

  __device__ __forceinline__ static LaneKeys read(const TileNote& note, int32_t tile, uint32_t block, uint32_t first) {
    LaneKeys keys{tile * gpu::kScoreTile + first, reinterpret_cast<const uint16_t*>(&note.present)[block]};
#pragma unroll
    for (int key = 0; key < kKeys; ++key) keys.scales[key] = note.scales[first + key * kKeyDistance];
    return keys;
  }
};

// The compiler would rather work a value out again at every tile than keep it in a register. It cannot repeat a
// shuffle, which takes the whole warp.
__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  return __shfl_sync(gpu::kAllLanes, value, static_cast<int>(threadIdx.x));
}

// The same for a value that all lanes share, which stays in a uniform register.
__device__ __forceinline__ uint32_t opaque_uniform(uint32_t value) { return __reduce_max_sync(gpu::kAllLanes, value); }

__device__ __forceinline__ float* opaque(float* pointer) {
  ptx::make_opaque(pointer);
  return pointer;
}

}  // namespace sparsemla::gpu::sm90::scores
