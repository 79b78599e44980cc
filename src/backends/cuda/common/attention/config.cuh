// The compile-time shape of one attention kernel. A *line* is one head of one token, and a *chunk* is 64 channels.
#pragma once

#include "backends/cuda/common/attention/layouts.h"
#include "backends/cuda/common/launch.cuh"

namespace sparsemla::gpu::attention {

inline constexpr int kChunkChannels = 64;
inline constexpr int kWarpKeys = 16;

// A warp's 16 rows of a product's left side, for 32 terms of the sum: as 16-bit values, and as e4m3.
struct Fragments {
  uint32_t blocks[2][4];
};

struct ByteBlocks {
  uint32_t blocks[4];
};

inline constexpr int kSquads = 2;

enum class Role { kLoader, kSquad };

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

  static constexpr int kCopiedBytes =
      max_of(max_of(kQuantizedOffset + kLayout.quantized.bytes(), kPlainOffset + kLayout.plain.bytes()),
             kScaleOffset + kLayout.scales.bytes - kSeparateScaleBytes);
  // An odd number of 16-byte pieces puts eight consecutive rows in different banks.
  static constexpr int kStride = (ceil_div(kCopiedBytes + kSeparateScaleBytes, 16) | 1) * 16;

  static_assert(kLayout.quantized.dtype == DType::kFloat8E4M3 && kCopiedBytes % 16 == 0 && kScaleOffset % 16 == 0);
  static_assert(kQuantizedChunks == 0 || kPlainChunks == 0 || (kGroupScales && kPlainType == DType::kBFloat16),
                "a row's scale is divided out of its plain channels, which needs bf16's range");
};

// `Arch` supplies the tile's size and the instructions that differ between GPU generations.
template <class ArchType, int kLayoutIndex, int kLineCount>
struct Config {
  using Arch = ArchType;
  using Row = RowShape<kLayoutIndex>;

  static constexpr int kLines = kLineCount;
  static constexpr int kTileKeys = Arch::kTileKeys;
  static constexpr int kSums = kLines / 2;  // A thread's share of a 16 x kLines product.

  static constexpr int kValueChunks = kValueChannels / kChunkChannels;
  static constexpr bool kQuantizedValues = Row::kQuantizedChunks > 0;
  static constexpr bool kPlainValues = Row::kQuantizedChunks < kValueChunks;

  static constexpr int kBatchSteps = Arch::batch_steps(kLines);
  static constexpr int kStepsAhead = Arch::steps_ahead(kLines);
  static constexpr int kPlainStepsAhead = max_of(kStepsAhead / 2, kBatchSteps);
  static constexpr bool kCrowded = kLines == 64 && kPlainValues;  // Short of registers.

  // The squads' warps come before the loaders.
  static constexpr int kSquadWarps = kTileKeys / kWarpKeys;
  static constexpr int kBothSquadsWarps = kSquads * kSquadWarps;
  static constexpr int kLoaderWarps = kTileKeys / kWarpKeys;
  static constexpr int kThreads = (kBothSquadsWarps + kLoaderWarps) * kWarpSize;

  static constexpr int kStageBytes = kTileKeys * Row::kStride;
  static constexpr int kOperandBytes = kLines * 128;
  static constexpr bool kBulkCopies = Arch::kBulkCopies;

  __device__ static constexpr int tile_offset(int key, int byte) { return key * Row::kStride + byte; }
};

}  // namespace sparsemla::gpu::attention
