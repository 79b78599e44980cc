// Index keys and queries in shared memory: rows of 128 bytes, whatever the cache's width, in 16-byte pieces.
#pragma once

#include "core/portable.h"

namespace sparsemla::gpu::index_scores {

inline constexpr int kScoreRowBytes = 128;
inline constexpr int kPieceBytes = 16;
inline constexpr int kScorePieces = kScoreRowBytes / kPieceBytes;

// The 128-byte swizzle of wgmma and TMA. It also keeps plain loads of fragments free of bank conflicts.
SPARSEMLA_PORTABLE constexpr int swizzled_offset(int row, int piece) {
  return row * kScoreRowBytes + (piece ^ (row & 7)) * kPieceBytes;
}

}  // namespace sparsemla::gpu::index_scores
