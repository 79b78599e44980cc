// Keys and queries as fp16 operands of mma.sync.
//
// A dot product may take its channels in any order. Lane c of a quad takes bytes [32 c, 32 c + 32) of a key or a head,
// and step s of the product takes word s of those, so a fragment is two plain 16-byte loads.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/rows.h"
#include "backends/cuda/ptx/math.cuh"

namespace sparsemla::gpu::sm80::scores {

inline constexpr int kQuadLanes = 4;
inline constexpr int kSteps = gpu::kScoreRowBytes / 16;
inline constexpr int kLanePieces = gpu::kScorePieces / kQuadLanes;

// Moving an e4m3 value's bits into an fp16 divides it by 2^8. This undoes it for both operands.
inline constexpr float kProductScale = 65536.0F;

// Sixteen channels: bytes 0 and 2 of word i in pairs[2 i], bytes 1 and 3 in pairs[2 i + 1].
struct WidePiece {
  uint32_t pairs[8];
};

// If any channel is NaN then so is the first, which makes the dot product NaN as well.
__device__ __forceinline__ WidePiece widen(const uint4& piece) {
  constexpr uint32_t kSignAndMagnitude = 0xBF80BF80;
  const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
  WidePiece wide;
  uint32_t carries = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t even = ptx::prmt<0xA280>(words[i]);
    const uint32_t odd = ptx::prmt<0xB391>(words[i]);
    wide.pairs[2 * i] = (even << 7) & kSignAndMagnitude;
    wide.pairs[2 * i + 1] = (odd << 7) & kSignAndMagnitude;
    carries |= (words[i] & 0x7F7F7F7F) + 0x01010101;
  }
  if ((carries & 0x80808080) != 0) wide.pairs[0] = 0x7FFF;
  return wide;
}

}  // namespace sparsemla::gpu::sm80::scores
