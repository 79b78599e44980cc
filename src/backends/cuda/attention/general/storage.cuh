// The shared memory of an attention CTA.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/config.cuh"
#include "backends/cuda/attention/seat.cuh"
#include "backends/cuda/attention/variant.h"
#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/barrier.cuh"

namespace sparsemla::gpu::attention {

// The right-hand side of an MMA: 64 16-bit values for each Q row, swizzled against bank conflicts.
template <int kQRows>
struct alignas(1024) Operand {
  uint4 pieces[kQRows][8];

  __device__ __forceinline__ uint4& piece(int q_row, int index) { return pieces[q_row][index ^ (q_row % 8)]; }
};

// What the producers tell the others about a tile of keys.
template <int kTileKeys>
struct TileHeader {
  // Each producer writes a byte of its own, so a flag is one bit of every byte.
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

// The QK consumers fill this once all PV consumers have arrived on `taken`. Each pair is for the keys of a lane's two
// rows.
template <class Config>
struct Handover {
  float2 logits[Config::kQRowSets][Config::kRoleWarps][kWarpSize];  // In base 2, each plus its key's exponent.
  alignas(16) uint32_t inverse_scales[8][Config::kRoleWarps];       // 2 to minus that exponent, in bf16.
  Mbarrier taken;
};

// Each group's f16 scale relative to its key's, in the order that a lane (mod 4) meets the keys as values.
template <class Config>
struct alignas(16) GroupScales {
  uint16_t halves[max_of(Config::Row::kGroups, 1)][4][Config::kTileKeys / 4];
};

// Where a Q row's accumulators go, and what they are multiplied by on the way.
struct alignas(16) OutputRow {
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
  using QRows = Operand<Config::kQRows>;

  // The PV consumers fill these from the ring and arrive on `queries_converted`, which the QK consumers await.
  QRows queries[Row::kChunks];

  // The PV consumers alone write and read these.
  QRows probs[Config::kProbTypes];
  alignas(16) float rescalings[Config::kQRows];
  float max_logits[Config::kQRows];
  WorkItem pv_items[2];  // In turn. Registers are short.
  OutputRow output_rows[Config::kQRows];

  // The producers fill a stage of `key_ring`. The QK consumers await it, add its scales and arrive on `scored`; the PV
  // consumers await that, and free the stage.
  TileHeader<Config::kTileKeys> headers[kMaxKeyStages];
  GroupScales<Config> group_scales[kMaxKeyStages];
  Pipeline<kMaxKeyStages> key_ring;
  Mbarrier scored[kMaxKeyStages];
  Handover<Config> handover;
  uint32_t spare[kWarpSize];

  alignas(16) float logit_factors[Config::kQRows];  // They belong to the queries.
  Mbarrier queries_converted;

  // What the partner sends. Its accumulators land in the ring.
  SoftmaxState peer_states[Config::Traits::kClusters ? Config::kQRows : 1];
  Mailbox state_mailbox;
  Mailbox acc_mailbox;

  // Behind this struct come the second terms of split queries, if any, and then the key stages.
  static constexpr int kSecondTermBytes = Row::kPlainChunks * Config::kOperandBytes;

  __device__ __forceinline__ QRows* second_terms() { return reinterpret_cast<QRows*>(this + 1); }

  __device__ __forceinline__ std::byte* ring(const Params& params) {
    return reinterpret_cast<std::byte*>(this + 1) + (params.two_term_queries ? kSecondTermBytes : 0);
  }

  // The 16 rows of a tile that belong to one warp of a role. Those of an even warp and the next are contiguous.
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
    constexpr int kRoleThreads = Config::kRoleWarps * kWarpSize;
    key_ring.init(kRoleThreads, kPvConsumers * kRoleThreads);
    for (Mbarrier& barrier : scored) barrier.init(kRoleThreads);
    queries_converted.init(kPvConsumers * kRoleThreads);
    handover.taken.init(kPvConsumers * kRoleThreads);
  }

  __device__ __forceinline__ void open_mailboxes() {
    state_mailbox.open();
    acc_mailbox.open();
    state_mailbox.expect(sizeof(peer_states));
    acc_mailbox.expect(Config::kQRows * kMlaHead.value_width / kPvConsumers * sizeof(float));
  }
};

template <class Config>
using PvBarrier = NamedBarrier<1, Config::kPvWarps * kWarpSize>;

}  // namespace sparsemla::gpu::attention
