// The shape and shared memory of the wide attention kernel: 64 Q rows against 16-bit keys that need no conversion.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "backends/cuda/arch/sm90/attention_traits.cuh"
#include "backends/cuda/attention/general/storage.cuh"
#include "backends/cuda/primitives/pipeline.cuh"

namespace sparsemla::gpu::sm90::wide {

using namespace gpu;             // NOLINT(google-build-using-namespace): this kernel is made of those splits.
using namespace gpu::attention;  // NOLINT(google-build-using-namespace)

inline constexpr int kStages = 2;

// A stage is filled and freed in splits, so that two stages are enough. The front is the leaders' half of the values
// and any rotary channels; the middle and the back are the followers' half.
enum Slice : int { kFront, kMiddle, kBack, kSlices };

__device__ constexpr Slice slice_of_chunk(int chunk) {
  return chunk / 2 == 2 ? kMiddle : chunk / 2 == 3 ? kBack : kFront;
}

template <int kLayoutIndex>
struct Shape {
  using Row = RowShape<kLayoutIndex>;

  static constexpr int kQRows = 64;
  static constexpr int kTileKeys = 64;
  static constexpr int kGroupWarps = kWarpgroupThreads / kWarpSize;
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kChunkBytes = 64 * 128;
  static constexpr int kStageBytes = Row::kChunks * kChunkBytes;

  // The tensor cores read queries and keys where they lie, so both are swizzled, one chunk after another.
  __device__ static constexpr int tile_offset(int row, int byte) {
    return byte / 128 * kChunkBytes + row * 128 + ((byte % 128) ^ (row % 8 * 16));
  }
};

// How TMA may fetch runs of 16 consecutive main keys.
struct KeyRuns {
  CUtensorMap map;
  bool mapped = false;
  bool paired = false;  // Two CTAs of a CTA group form a cluster, and each run is fetched once for both.
};

template <class Config>
__device__ __forceinline__ int rank_in_pair(const ThreadCoord& coord) {
  return coord.first_q_row / Config::kQRows % 2;
}

// What a leader tells its follower to do next.
enum Step : uint32_t { kSkipTile, kAddTile, kAddTileOnSignal, kStoreResult };

// The leaders arrive when the followers' MMAs should start.
using PvStart = NamedBarrier<2, 2 * kWarpgroupThreads>;

template <class Config>
struct alignas(1024) Storage {
  // The leaders alone write and read these.
  std::byte queries[Config::kStageBytes];

  // A leader warp fills its split of these for the follower warp with the same Q rows, lane for lane.
  uint4 probs[Config::kGroupWarps][Config::kTileKeys / 16][kWarpSize];
  float2 factors[Config::kGroupWarps][8];
  uint32_t steps[Config::kGroupWarps];
  Pipeline<1> handovers[Config::kGroupWarps];

  // The producers fill each split and the leaders await it. Those who add its values free it. A header is in the front.
  TileHeader<Config::kTileKeys> headers[kStages];
  Pipeline<kStages> key_rings[kSlices];
  uint32_t spare[kWarpSize];

  __device__ __forceinline__ SharedAddress key_stage(uint32_t stage) const {
    return shared_address(this + 1) + stage * Config::kStageBytes;
  }

  __device__ __forceinline__ void init_barriers(const KeyRuns& runs) {
    for (auto& ring : key_rings)
      ring.init(kWarpgroupThreads, kWarpgroupThreads + (runs.paired ? Config::kGroupWarps : 0));
    for (auto& handover : handovers) handover.init(kWarpSize, kWarpSize);
  }

  // For a whole warpgroup. A pair's producers write to both CTAs, so they must hear from both.
  __device__ __forceinline__ void free_keys(Slice slice, uint32_t stage, const KeyRuns& runs,
                                            const ThreadCoord& coord) {
    Mbarrier& empty = key_rings[slice].empty[stage];
    empty.arrive();
    empty.arrive_remote(rank_in_pair<Config>(coord) ^ 1, runs.paired & (coord.lane == 0));
  }
};

}  // namespace sparsemla::gpu::sm90::wide
