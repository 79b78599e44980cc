// The shared memory of an attention block.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/config.cuh"
#include "backends/cuda/common/attention/variant.h"
#include "backends/cuda/common/barriers.cuh"

namespace sparsemla::gpu::attention {

// The right-hand side of a product: 64 16-bit values for each line, swizzled against bank conflicts.
template <int kLines>
struct alignas(1024) Operand {
  uint4 pieces[kLines][8];

  __device__ __forceinline__ uint4& piece(int line, int index) { return pieces[line][index ^ (line % 8)]; }
};

// What the loaders tell the scorers about a tile of keys.
template <int kTileKeys>
struct TileHeader {
  enum Flag : uint32_t { kSomeKeySeen = 1, kSomeKeyHidden = 2, kBiased = 4, kLastOfItem = 8 };

  alignas(4) uint8_t warp_flags[kTileKeys / kWarpKeys];
  uint8_t seen_by[kTileKeys];
  int32_t indices[kTileKeys];  // Only where biased, as is the position.
  int32_t first_position;

  __device__ __forceinline__ uint32_t flags() const {
    uint32_t all = 0;
#pragma unroll
    for (int warp = 0; warp < kTileKeys / kWarpKeys; ++warp) all |= warp_flags[warp];
    return all;
  }
};

// What the scorers tell the summers to do next. Only kRescale combines with another, kAddTile, and it comes first.
enum Step : uint32_t { kSkipTile = 0, kAddTile = 1, kRescale = 2, kStoreResult = 4, kStop = 8 };

template <class Config>
struct Message {
  uint32_t steps;
  int32_t first_row;  // These three go with kStoreResult.
  int32_t lines[2];   // The first of this block's, and the end of the group's.
  int32_t slot;
  alignas(16) float factors[Config::kLines];  // For kRescale and kStoreResult.
  // Each group's f16 scale relative to its key's, in the order that a summer's lane (mod 4) meets the keys.
  alignas(16) uint16_t group_scales[max_of(Config::Row::kGroups, 1)][4][Config::kTileKeys / 4];
};

template <class Config>
struct Storage {
  using Row = typename Config::Row;
  using Lines = Operand<Config::kLines>;

  // The scorers alone write and read these.
  Lines queries[Row::kChunks];

  // The scorers fill a stage of `weight_ring`; the summers await and free it. Quantised and plain values each have
  // weights of their own type, in that order.
  Lines weights[Config::kWeightStages][int{Config::kQuantizedValues} + int{Config::kPlainValues}];
  Message<Config> messages[Config::kWeightStages];
  RingBarriers<Config::kWeightStages> weight_ring;

  // The loaders fill a stage of `key_ring` and the scorers await it. The summers free it after each tile's message.
  TileHeader<Config::kTileKeys> headers[kMaxKeyStages];
  RingBarriers<kMaxKeyStages> key_ring;

  // The scorers' state for each line, and their room to combine the warps' values.
  alignas(16) float logit_factors[Config::kLines];
  alignas(16) float references[Config::kLines];
  alignas(16) float warp_values[Config::kScorerWarps][Config::kLines];
  alignas(16) float warp_peaks[Config::kScorerWarps][Config::kLines];

  // Behind this struct come the second terms of split queries, if any, and then the key stages.
  static constexpr int kSecondTermBytes = Row::kPlainChunks * Config::kOperandBytes;

  __device__ __forceinline__ Lines* second_terms() { return reinterpret_cast<Lines*>(this + 1); }

  __device__ __forceinline__ const std::byte* key_stage(const Params& params, uint32_t stage) const {
    return reinterpret_cast<const std::byte*>(this + 1) + (params.split_queries ? kSecondTermBytes : 0) +
           stage * Config::kStageBytes;
  }

  __device__ __forceinline__ void init_barriers() {
    key_ring.init(Config::kLoaderWarps, Config::kSummerWarps);
    weight_ring.init(Config::kScorerWarps, Config::kSummerWarps);
  }
};

// A thread's place in its block's work.
struct Seat {
  int lane;
  int warp;  // Within its role.
  int team;
  int first_line;  // Of this block, among those of a group.

  // Its place in a product's result: rows `row()` and 8 below, and columns `column()` and the next of every 8.
  __device__ __forceinline__ int row() const { return lane / 4; }
  __device__ __forceinline__ int column() const { return lane % 4 * 2; }
};

// The shuffle tells the compiler that a warp stays together.
__device__ __forceinline__ int uniform_warp_index() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);
}

template <class Config>
__device__ __forceinline__ Seat take_seat(const Params& params, int warp_in_role) {
  __builtin_assume(warp_in_role >= 0 && warp_in_role < Config::kThreads / kWarpSize);
  const auto block = static_cast<int32_t>(blockIdx.x);
  return {static_cast<int>(threadIdx.x % kWarpSize), warp_in_role, params.team_blocks.quotient(block),
          params.team_blocks.remainder(block) * Config::kLines};
}

template <class Config>
using ScorerBarrier = NamedBarrier<1, Config::kScorerWarps * kWarpSize>;

// The two values of a per-line array that belong to a thread's columns in one block of 8 lines.
__device__ __forceinline__ float2& line_pair(float* values, const Seat& seat, int block) {
  return *reinterpret_cast<float2*>(values + 8 * block + seat.column());
}

}  // namespace sparsemla::gpu::attention
