// The compile-time shape of one attention kernel. A *Q row* is one head of one token, and a *chunk* is 64 channels.
#pragma once

#include "backends/cuda/attention/layouts.h"
#include "backends/cuda/runtime/launch.cuh"

namespace sparsemla::gpu::attention {

inline constexpr int kChunkChannels = 64;
inline constexpr int kWarpKeys = 16;

// A warp's 16 rows of an MMA's left side, for 32 terms of the sum: as 16-bit values, and as e4m3.
struct FragmentA {
  uint32_t blocks[2][4];
};

struct ByteBlocks {
  uint32_t blocks[4];
};

// A *role* has a warp for every 16 keys of a tile. A CTA has two squads of PV consumers, then QK consumers, then
// producers.
inline constexpr int kPvConsumers = 2;

enum class Role { kPvConsumer, kQkConsumer, kProducer };

// How a run of MMAs is issued: so many steps at once, with their loads so many steps ahead.
struct MmaSchedule {
  int batch;
  int ahead;

  // A step of 16-bit values loads twice the registers.
  __host__ __device__ constexpr MmaSchedule plain() const { return {batch, max_of(ahead / 2, batch)}; }
};

// How the rows of one layout lie in shared memory: as in the cache, with any separate scales behind them.
template <int kLayoutIndex>
struct RowShape {
  static constexpr Layout kLayout = kLayouts.items[kLayoutIndex];

  static constexpr int kChunks = kLayout.width() / kChunkChannels;
  static constexpr int kQuantizedChunks = kLayout.quantized.channels / kChunkChannels;
  static constexpr int kPlainChunks = kChunks - kQuantizedChunks;
  static constexpr int kQuantizedOffset = kLayout.quantized.offset;
  static constexpr int kPlainOffset = kLayout.plain.offset;
  static constexpr DType kPlainType = kPlainChunks > 0 ? kLayout.plain.dtype : DType::kFloat16;

  static constexpr ScaleType kScaleType = kLayout.scales.type;
  static constexpr bool kGroupScales = kScaleType == ScaleType::kFloat32 || kScaleType == ScaleType::kE8m0;
  static constexpr int kGroups = kGroupScales ? kLayout.groups() : 0;
  static constexpr int kGroupChunks = kGroupScales ? kLayout.scales.group_channels / kChunkChannels : kChunks;
  static constexpr int kScaleOffset = kLayout.scales.offset;
  static constexpr int kSeparateScaleBytes = kLayout.scales.place == ScalePlace::kAfterRows ? kLayout.scales.bytes : 0;

  // Scaled queries are below 2^5 and there are under 2^10 channels, so in these units no sum over finite keys
  // overflows.
  static constexpr int kAccShift = kGroupScales || kPlainType == DType::kBFloat16 ? 16 : 0;

  static constexpr int kCopiedBytes =
      max_of(max_of(kQuantizedOffset + kLayout.quantized.bytes(), kPlainOffset + kLayout.plain.bytes()),
             kScaleOffset + kLayout.scales.bytes - kSeparateScaleBytes);
  // An odd number of 16-byte pieces puts eight consecutive rows in different banks.
  static constexpr int kStride = (ceil_div(kCopiedBytes + kSeparateScaleBytes, 16) | 1) * 16;

  static_assert(kLayout.quantized.dtype == DType::kFloat8E4M3 && kCopiedBytes % 16 == 0 && kScaleOffset % 16 == 0);
  static_assert(kQuantizedChunks == 0 || kPlainChunks == 0 || (kGroupScales && kPlainType == DType::kBFloat16),
                "a row's scale is divided out of its plain channels, which needs bf16's range");
};

// `Traits` supplies the tile's size and the instructions that differ between GPU generations.
template <class ArchTraits, int kLayoutIndex, int kQRowCount>
struct Config {
  using Traits = ArchTraits;
  using Row = RowShape<kLayoutIndex>;

  static constexpr int kQRows = kQRowCount;
  static constexpr int kTileKeys = Traits::kTileKeys;
  static constexpr int kAccs = kQRows / 2;      // A thread's share of a 16 x kQRows MMA.
  static constexpr int kQRowSets = kQRows / 4;  // A *set* is the even or the odd Q rows of a CTA of 8.

  static constexpr int kValueChunks = kMlaHead.value_width / kChunkChannels;
  static constexpr bool kHasRope = Row::kChunks > kValueChunks;
  static constexpr bool kQuantizedValues = Row::kQuantizedChunks > 0;
  static constexpr bool kPlainValues = Row::kQuantizedChunks < kValueChunks;
  static constexpr int kProbTypes = int{kQuantizedValues} + int{kPlainValues};  // Each has its own, in that order.

  static constexpr MmaSchedule kQkSchedule = Traits::qk_schedule(kQRows);
  static constexpr MmaSchedule kPvSchedule = Traits::pv_schedule(kQRows);
  // Whether the PV consumers are short of registers.
  static constexpr bool kCrowded = (kQRows == 64 && kPlainValues) || Traits::ctas_per_sm(kQRows) > 1;

  static constexpr int kRoleWarps = kTileKeys / kWarpKeys;
  static constexpr int kPvWarps = kPvConsumers * kRoleWarps;
  static constexpr int kThreads = (kPvWarps + 2 * kRoleWarps) * kWarpSize;

  static constexpr int kStageBytes = kTileKeys * Row::kStride;

  // An item's queries pass through the first stages before its keys.
  static constexpr int kQRowBytes = 2 * Row::kChunks * kChunkChannels;
  static constexpr int kStageQRows = min_of(kQRows, kTileKeys / 2);
  static_assert(kStageQRows * kQRowBytes <= kStageBytes);

  // Few stages of 16-bit rows fit, so the ring may end with half of one.
  static constexpr bool kHalvesStages = kTileKeys == 64 && !kQuantizedValues;

  static constexpr int kOperandBytes = kQRows * 128;
  static constexpr bool kTma = Traits::kTma;

  __device__ static constexpr int tile_offset(int key, int byte) { return key * Row::kStride + byte; }
};

}  // namespace sparsemla::gpu::attention
