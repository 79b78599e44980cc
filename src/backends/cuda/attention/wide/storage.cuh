// The shape and shared memory of the wide kernel.
#pragma once

#include <cuda.h>
#include <cstdint>

#include "backends/cuda/attention/producer/row_copies.cuh"
#include "backends/cuda/attention/tile.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace sparsemla::gpu::attention::wide {

inline constexpr int kStages = 2;

// A stage is filled and freed in three slices, so that two stages are enough. The front is the QK-PV consumer's half of
// the values, and any rotary channels. The middle and the back are the PV consumer's half.
enum Slice : int { kFront, kMiddle, kBack, kSlices };

__device__ constexpr Slice slice_of_chunk(int chunk) {
  return chunk / 2 == 2 ? kMiddle : chunk / 2 == 3 ? kBack : kFront;
}

template <class ArchTraits, class RowType>
struct Shape {
  using Traits = ArchTraits;
  using Row = RowType;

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
  bool paired = false;  // Two CTAs form a cluster, and TMA multicasts each run to both.
};

template <class Config>
__device__ __forceinline__ int rank_in_pair(const ThreadCoord& coord) {
  return coord.first_q_row / Config::kQRows % 2;
}

// What a warp of the QK-PV consumer tells its counterpart in the PV consumer to do next.
enum Step : uint32_t { kSkipTile, kAddTile, kAddTileOnSignal, kStoreResult };

// The QK-PV consumer arrives when the PV consumer's MMAs should start.
using PvStart = NamedBarrier<2, 2 * kWarpgroupThreads>;

template <class Config>
struct alignas(1024) Storage {
  // Only the QK-PV consumer writes and reads these.
  std::byte queries[Config::kStageBytes];

  // Each warp of the QK-PV consumer fills its part for the PV consumer's warp with the same Q rows, lane for lane.
  uint4 probs[Config::kGroupWarps][Config::kTileKeys / 16][kWarpSize];
  float2 factors[Config::kGroupWarps][8];
  uint32_t steps[Config::kGroupWarps];
  Pipeline<1> handovers[Config::kGroupWarps];

  // The producer fills each slice, and the QK-PV consumer awaits it. The consumer of its values frees it. A header
  // arrives with the front slice.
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

  // For a whole warpgroup. With multicast, a producer writes to both CTAs, so it must hear from both.
  __device__ __forceinline__ void free_keys(Slice slice, uint32_t stage, const KeyRuns& runs,
                                            const ThreadCoord& coord) {
    Mbarrier& empty = key_rings[slice].empty[stage];
    empty.arrive();
    empty.arrive_remote(rank_in_pair<Config>(coord) ^ 1, runs.paired & (coord.lane == 0));
  }
};

// Calls `visit(q_row, chunk, address, live)` with this lane's 16 bytes of the chunks of four Q rows. Q rows past the
// group's last head are not live.
template <class Config, class Visit>
__device__ __forceinline__ void visit_queries(const Params& params, const WorkItem& item, const ThreadCoord& coord,
                                              const Visit& visit) {
  const AttentionProblem& problem = params.problem;
#pragma unroll 1
  for (int q_row = 16 * coord.warp + coord.lane / 8; q_row < 16 * (coord.warp + 1); q_row += 4) {
    const int32_t member = params.heads.quotient(coord.first_q_row + q_row);
    const int32_t head = params.heads.remainder(coord.first_q_row + q_row);
    const bool live = member < item.tokens;
    const int32_t row = item.first_row + (live ? member : 0);
#pragma unroll
    for (int chunk = 0; chunk < Config::Row::kChunks; ++chunk) {
      const int first = chunk * kChunkChannels;
      const uint16_t* from =
          first < Config::Row::kValueWidth ? problem.q_latent.row(row, head) + first : problem.q_rope.row(row, head);
      visit(q_row, chunk, from + coord.lane % 8 * 8, live);
    }
  }
}

template <class Config>
__device__ __forceinline__ void copy_queries(const Params& params, const WorkItem& item, const ThreadCoord& coord,
                                             SharedAddress to) {
  visit_queries<Config>(params, item, coord, [&](int q_row, int chunk, const uint16_t* from, bool live) {
    ptx::cp_async<16>(to + Config::tile_offset(q_row, coord.lane % 8 * 16) + chunk * Config::kChunkBytes, from, live);
  });
  ptx::cp_async_commit();
}

template <class Config>
__device__ __forceinline__ void prefetch_queries(const Params& params, const WorkItem& item, const ThreadCoord& coord) {
  visit_queries<Config>(params, item, coord, [&](int /*q_row*/, int /*chunk*/, const uint16_t* from, bool live) {
    if (live & (coord.lane % 4 == 0)) ptx::prefetch_l2(from);
  });
}

}  // namespace sparsemla::gpu::attention::wide
