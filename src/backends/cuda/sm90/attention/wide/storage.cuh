// The shape and shared memory of the wide attention kernel: 64 lines against 16-bit keys that need no conversion.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/storage.cuh"
#include "backends/cuda/sm90/attention/arch.cuh"

namespace sparsemla::sm90::wide {

using namespace gpu;             // NOLINT(google-build-using-namespace): this kernel is made of those parts.
using namespace gpu::attention;  // NOLINT(google-build-using-namespace)

template <int kLayoutIndex>
struct Shape {
  using Arch = AttentionArch;
  using Row = RowShape<kLayoutIndex>;

  static constexpr int kLines = 64;
  static constexpr int kTileKeys = 64;
  static constexpr int kGroupWarps = kWarpgroupThreads / kWarpSize;
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kChunkBytes = 64 * 128;
  static constexpr int kStageBytes = Row::kChunks * kChunkBytes;
  static constexpr bool kBulkCopies = false;

  // The tensor cores read queries and keys where they lie, so both are swizzled, one chunk after another.
  __device__ static constexpr int tile_offset(int row, int byte) {
    return byte / 128 * kChunkBytes + row * 128 + ((byte % 128) ^ (row % 8 * 16));
  }
};

// What a leader tells its follower to do next.
enum Step : uint32_t { kSkipTile, kAddTile, kStoreResult };

template <class Config>
struct alignas(1024) WideStorage {
  // The leaders alone write and read these.
  std::byte queries[Config::kStageBytes];

  // A leader warp fills its part of these for the follower warp with the same lines, lane for lane.
  uint4 weights[Config::kGroupWarps][Config::kTileKeys / 16][kWarpSize];
  float2 factors[Config::kGroupWarps][8];
  uint32_t steps[Config::kGroupWarps];
  RingBarriers<1> handovers[Config::kGroupWarps];

  // The loaders fill a stage and the leaders await it. Leaders and followers free it.
  TileHeader<Config::kTileKeys> headers[2];
  RingBarriers<2> key_ring;
  uint32_t spare[kWarpSize];

  __device__ __forceinline__ const std::byte* key_stage(const Params& /*params*/, uint32_t stage) const {
    return reinterpret_cast<const std::byte*>(this + 1) + stage * Config::kStageBytes;
  }

  __device__ __forceinline__ void init_barriers() {
    key_ring.init(kWarpgroupThreads, 2 * kWarpgroupThreads);
    for (auto& handover : handovers) handover.init(kWarpSize, kWarpSize);
  }
};

}  // namespace sparsemla::sm90::wide
