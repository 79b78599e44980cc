// The shared memory of an attention block.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/config.cuh"
#include "backends/cuda/attention/seat.cuh"
#include "backends/cuda/attention/variant.h"
#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/barrier.cuh"

namespace sparsemla::gpu::attention {

// The right-hand side of a product: 64 16-bit values for each line, swizzled against bank conflicts.
template <int kLines>
struct alignas(1024) Operand {
  uint4 pieces[kLines][8];

  __device__ __forceinline__ uint4& piece(int line, int index) { return pieces[line][index ^ (line % 8)]; }
};

// What the loaders tell the others about a tile of keys.
template <int kTileKeys>
struct TileHeader {
  // Each loader writes a byte of its own, so a flag is one bit of every byte.
  enum Flag : uint32_t {
    kSomeKeySeen = 0x01010101,
    kSomeKeyHidden = 2 * kSomeKeySeen,
    kBiased = 4 * kSomeKeySeen,
    kLastOfItem = 8 * kSomeKeySeen,
    kWrittenByThreads = 16 * kSomeKeySeen,  // The tensor cores may read it only after a proxy fence.
    kOverruns = 32 * kSomeKeySeen           // The item's only tile, whose logits become NaN.
  };

  alignas(4) uint8_t warp_flags[kTileKeys / kWarpKeys];
  uint8_t seen_by[kTileKeys];
  int32_t indices[kTileKeys];  // For biases.

  __device__ __forceinline__ uint32_t flags() const {
    uint32_t all = 0;
    memcpy(&all, __builtin_assume_aligned(warp_flags, 4), sizeof(warp_flags));
    return all;
  }
};

// The scorers fill this once all adders have arrived on `taken`. Each pair is for the keys of a lane's two rows.
template <class Config>
struct Handover {
  float2 logits[Config::kLineSets][Config::kSquadWarps][kWarpSize];  // In base 2, each plus its key's exponent.
  alignas(16) uint32_t inverse_scales[8][Config::kSquadWarps];       // 2 to minus that exponent, in bf16.
  Mbarrier taken;
};

// Each group's f16 scale relative to its key's, in the order that a lane (mod 4) meets the keys as values.
template <class Config>
struct alignas(16) GroupScales {
  uint16_t halves[max_of(Config::Row::kGroups, 1)][4][Config::kTileKeys / 4];
};

// Where a line's sums go, and what they are multiplied by on the way.
struct alignas(16) Destination {
  std::byte* channels;  // Null if nowhere.
  float factor;
};

// A tile's place in the ring. Its barriers and header go by `stage`. Where the ring has an odd number of half stages,
// its rows lie in two of those from `half` on.
struct TilePosition : PipelineState {
  uint32_t half = 0;

  __device__ __forceinline__ void advance(const Params& params) {
    PipelineState::advance(params.key_stages);
    half += 2;
    if (half >= params.half_stages) half -= params.half_stages;
  }
};

template <class Config>
struct Storage {
  using Row = typename Config::Row;
  using Lines = Operand<Config::kLines>;

  // The adders fill these from the ring and arrive on `queries_converted`, which the scorers await.
  Lines queries[Row::kChunks];

  // The adders alone write and read these.
  Lines weights[Config::kWeightTypes];
  alignas(16) float rescalings[Config::kLines];
  float peaks[Config::kLines];
  WorkItem added_items[2];  // In turn. Registers are short.
  Destination destinations[Config::kLines];

  // The loaders fill a stage of `key_ring`. The scorers await it, add its scales and arrive on `scored`; the adders
  // await that, and free the stage.
  TileHeader<Config::kTileKeys> headers[kMaxKeyStages];
  GroupScales<Config> group_scales[kMaxKeyStages];
  Pipeline<kMaxKeyStages> key_ring;
  Mbarrier scored[kMaxKeyStages];
  Handover<Config> handover;
  uint32_t spare[kWarpSize];

  alignas(16) float logit_factors[Config::kLines];  // They belong to the queries.
  Mbarrier queries_converted;

  // What the partner sends. Its sums land in the ring.
  SoftmaxTotals partner_totals[Config::Arch::kClusters ? Config::kLines : 1];
  Mailbox totals_mailbox;
  Mailbox sums_mailbox;

  // Behind this struct come the second terms of split queries, if any, and then the key stages.
  static constexpr int kSecondTermBytes = Row::kPlainChunks * Config::kOperandBytes;

  __device__ __forceinline__ Lines* second_terms() { return reinterpret_cast<Lines*>(this + 1); }

  __device__ __forceinline__ std::byte* ring(const Params& params) {
    return reinterpret_cast<std::byte*>(this + 1) + (params.split_queries ? kSecondTermBytes : 0);
  }

  // The 16 rows of a tile that belong to one warp of a squad. Those of an even warp and the next are contiguous.
  __device__ __forceinline__ const std::byte* warp_rows(const Params& params, const TilePosition& at, int warp) {
    if constexpr (Config::kHalvesStages) {
      const uint32_t half = at.half + warp / 2;
      return ring(params) +
             Config::tile_offset((half < params.half_stages ? 2 * half + warp % 2 : warp % 2) * kWarpKeys, 0);
    }
    return ring(params) + at.stage * Config::kStageBytes + Config::tile_offset(warp * kWarpKeys, 0);
  }

  // For a whole warp. The shuffle tells the compiler that it stays together.
  __device__ __forceinline__ uint32_t tile_flags(uint32_t stage) const {
    return __shfl_sync(kAllLanes, headers[stage].flags(), 0);
  }

  __device__ __forceinline__ void init_barriers() {
    constexpr int kSquadThreads = Config::kSquadWarps * kWarpSize;
    key_ring.init(kSquadThreads, kAdderSquads * kSquadThreads);
    for (Mbarrier& barrier : scored) barrier.init(kSquadThreads);
    queries_converted.init(kAdderSquads * kSquadThreads);
    handover.taken.init(kAdderSquads * kSquadThreads);
  }

  __device__ __forceinline__ void open_mailboxes() {
    totals_mailbox.open();
    sums_mailbox.open();
    totals_mailbox.expect(sizeof(partner_totals));
    sums_mailbox.expect(Config::kLines * kMlaHead.value_width / kAdderSquads * sizeof(float));
  }
};

template <class Config>
using AddersBarrier = NamedBarrier<1, Config::kAdderWarps * kWarpSize>;

}  // namespace sparsemla::gpu::attention
