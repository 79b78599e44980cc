// Loads index keys with cp.async, which takes any page size and alignment.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/index_scores/swizzle.h"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "backends/cuda/runtime/launch.cuh"
#include "formats/cache_view.h"

namespace sparsemla::gpu::index_scores {

// By a whole warp. Starts copying each lane's entry into one of 32 swizzled rows, and its scale into one of 32 floats.
// Missing entries, and the channels past a narrow key's width, become zeros. Returns the mask of lanes with an entry.
__device__ __forceinline__ uint32_t copy_keys(const CacheView& cache, Entry entry, SharedAddress rows,
                                              SharedAddress scales) {
  constexpr int kRowsPerStep = kWarpSize / kScorePieces;
  const int lane = lane_index();
  const int piece = lane % kScorePieces;
  const uint32_t present = __ballot_sync(kAllLanes, entry.valid());
  const uint32_t wanted_rows = piece * kPieceBytes < cache.layout.width() ? present : 0;
  const Entry safe = entry.valid() ? entry : Entry{0, 0};
  const auto own_row = reinterpret_cast<uintptr_t>(cache.row(safe));
  const auto for_each_piece = [&](int step, auto copy) {
    const int row = step * kRowsPerStep + lane / kScorePieces;
    const auto* from = reinterpret_cast<const std::byte*>(__shfl_sync(kAllLanes, own_row, row));
    copy(rows + swizzled_offset(row, piece), from + piece * kPieceBytes, (wanted_rows >> row & 1) != 0);
  };
  if (cache.rows_aligned()) {
#pragma unroll
    for (int step = 0; step < kWarpSize / kRowsPerStep; ++step) {
      for_each_piece(step, [](SharedAddress to, const std::byte* from, bool wanted) {
        ptx::cp_async<kPieceBytes>(to, from, wanted);
      });
    }
  } else {
#pragma unroll 1
    for (int step = 0; step < kWarpSize / kRowsPerStep; ++step) {
      for_each_piece(step, [](SharedAddress to, const std::byte* from, bool wanted) {
        for (int byte = 0; byte < kPieceBytes; byte += 4) ptx::cp_async<4>(to + byte, from + byte, wanted);
      });
    }
  }
  ptx::cp_async<sizeof(float)>(scales + lane * sizeof(float), cache.row_scales(safe), entry.valid());
  return present;
}

}  // namespace sparsemla::gpu::index_scores
