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

// What the loaders tell the squads about a tile of keys.
template <int kTileKeys>
struct TileHeader {
  // Each loader writes a byte of its own, so a flag is one bit of every byte.
  enum Flag : uint32_t {
    kSomeKeySeen = 0x01010101,
    kSomeKeyHidden = 2 * kSomeKeySeen,
    kBiased = 4 * kSomeKeySeen,
    kLastOfItem = 8 * kSomeKeySeen,
    kWrittenByThreads = 16 * kSomeKeySeen  // The tensor cores may read it only after a proxy fence.
  };

  alignas(4) uint8_t warp_flags[kTileKeys / kWarpKeys];
  uint8_t seen_by[kTileKeys];
  int32_t indices[kTileKeys];  // For biases, as is the position.
  int32_t first_position;

  __device__ __forceinline__ uint32_t flags() const {
    uint32_t all = 0;
    memcpy(&all, __builtin_assume_aligned(warp_flags, 4), sizeof(warp_flags));
    return all;
  }
};

// What comes with a tile's weights.
template <class Config>
struct Message {
  alignas(16) float factors[Config::kLines];  // If the references moved: what the sums so far must be multiplied by.
  uint32_t references_moved[Config::kSquadWarps];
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

template <class Config>
struct Storage {
  using Row = typename Config::Row;
  using Lines = Operand<Config::kLines>;

  Lines queries[Row::kChunks];

  // A squad fills its own of these and arrives on `posted`, which both await. Nothing frees them: the other squad posts
  // only once it is done with them. Quantised and plain values each have weights of their own type, in that order.
  Lines weights[kSquads][int{Config::kQuantizedValues} + int{Config::kPlainValues}];
  Message<Config> messages[kSquads];
  PhaseBarrier posted[kSquads];

  // The loaders fill a stage of `key_ring`; both squads await and free it. The one that scores it adds the scales.
  TileHeader<Config::kTileKeys> headers[kMaxKeyStages];
  GroupScales<Config> group_scales[kMaxKeyStages];
  RingBarriers<kMaxKeyStages> key_ring;
  uint32_t spare[kWarpSize];

  // Each line's state, and room to combine the warps' values.
  alignas(16) float logit_factors[Config::kLines];
  alignas(16) float references[Config::kLines];
  Destination destinations[Config::kLines];
  alignas(16) float warp_values[Config::kBothSquadsWarps][Config::kLines];
  alignas(16) float warp_peaks[Config::kBothSquadsWarps][Config::kLines];

  // Behind this struct come the second terms of split queries, if any, and then the key stages.
  static constexpr int kSecondTermBytes = Row::kPlainChunks * Config::kOperandBytes;

  __device__ __forceinline__ Lines* second_terms() { return reinterpret_cast<Lines*>(this + 1); }

  __device__ __forceinline__ const std::byte* key_stage(const Params& params, uint32_t stage) const {
    return reinterpret_cast<const std::byte*>(this + 1) + (params.split_queries ? kSecondTermBytes : 0) +
           stage * Config::kStageBytes;
  }

  __device__ __forceinline__ void init_barriers() {
    key_ring.init(Config::kLoaderWarps * kWarpSize, Config::kBothSquadsWarps * kWarpSize);
    for (PhaseBarrier& barrier : posted) barrier.init(Config::kSquadWarps * kWarpSize);
  }
};

// A thread's place in its block's work.
struct Seat {
  int lane;
  int warp;  // Within its squad, or among the loaders.
  int squad;
  int team;
  int first_line;  // Of this block, among those of a group.

  // Its place in a product's result: rows `row()` and 8 below, and columns `column()` and the next of every 8.
  __device__ __forceinline__ int row() const { return lane / 4; }
  __device__ __forceinline__ int column() const { return lane % 4 * 2; }
};

// Each role has as many warps as a tile has sets of 16 keys. The compiler cannot tell that two seats are equal, so
// taking one again frees the registers of all that was derived from the last.
template <class Config>
__device__ __forceinline__ Seat take_seat(const Params& params) {
  constexpr int kRoleWarps = Config::kTileKeys / kWarpKeys;
  uint32_t thread = 0;
  int32_t block = 0;
  asm volatile("mov.u32 %0, %%tid.x; mov.u32 %1, %%ctaid.x;" : "=r"(thread), "=r"(block));
  // The shuffle tells the compiler that a warp stays together.
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(thread / kWarpSize), 0);
  __builtin_assume(warp >= 0 && warp < Config::kThreads / kWarpSize);
  const int32_t worker = max(block - params.rehearsing_blocks, 0);
  return {static_cast<int>(thread % kWarpSize), warp % kRoleWarps, warp / kRoleWarps,
          block < params.rehearsing_blocks ? kRehearsingTeam : params.team_blocks.quotient(worker),
          params.team_blocks.remainder(worker) * Config::kLines};
}

// Code that runs for the first time must come from memory, and would queue there behind the keys for microseconds. So
// one block rehearses it while earlier kernels still run. What it reads may be stale, which is safe as any value is.
__device__ __forceinline__ void wait_unless_rehearsing(const Seat& seat) {
  if (seat.team != kRehearsingTeam) wait_for_earlier_kernels();
}

template <class Config>
__device__ __forceinline__ int warp_among_squads(const Seat& seat) {
  return seat.squad * Config::kSquadWarps + seat.warp;
}

template <class Config>
using BothSquadsBarrier = NamedBarrier<1, Config::kBothSquadsWarps * kWarpSize>;

// Its calls take the squad's number.
template <class Config>
using SquadBarrier = NamedBarrier<2, Config::kSquadWarps * kWarpSize>;

// The two values of a per-line array that belong to a thread's columns in one block of 8 lines.
__device__ __forceinline__ float2& line_pair(float* values, const Seat& seat, int block) {
  return *reinterpret_cast<float2*>(values + 8 * block + seat.column());
}

}  // namespace sparsemla::gpu::attention
