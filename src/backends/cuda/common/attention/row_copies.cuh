// One loader warp's copies of its 16 rows of a tile. Lanes `first_lane` and on hold the rows' addresses. A row whose
// bit of `wanted` is clear is not read, but filled with zeros.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/common/async_copy.cuh"
#include "backends/cuda/common/attention/config.cuh"
#include "backends/cuda/common/warp.cuh"

namespace sparsemla::gpu::attention {

struct WarpRows {
  SharedAddress to;
  const std::byte* own;
  int first_lane;
  uint32_t wanted;
};

template <class Config>
__device__ __forceinline__ void copy_aligned_rows(const WarpRows& rows, int lane) {
  constexpr int kBytes = Config::Row::kCopiedBytes;
  // Where rows are whole cache lines, 8 lanes a row leave none idle. Otherwise fewer, longer runs split fewer sectors.
  constexpr int kRowLanes = kBytes % 128 == 0 ? 8 : kWarpSize;
  const int lane_offset = lane % kRowLanes * 16;
#pragma unroll 4
  for (int first = 0; first < kWarpKeys; first += kWarpSize / kRowLanes) {
    const int row = first + lane / kRowLanes;
    const std::byte* from = pointer_of_lane(rows.own, rows.first_lane + row) + lane_offset;
    const SharedAddress to = rows.to + Config::tile_offset(row, lane_offset);
#pragma unroll
    for (int offset = 0; offset < kBytes; offset += kRowLanes * 16) {
      if (offset + kRowLanes * 16 <= kBytes || offset + lane_offset < kBytes) {
        copy_async<16>(to + Config::tile_offset(0, offset), from + offset, ((rows.wanted >> row) & 1) != 0);
      }
    }
  }
}

template <class Config>
__device__ __forceinline__ void copy_unaligned_rows(const WarpRows& rows, int lane) {
#pragma unroll 1
  for (int row = 0; row < kWarpKeys; ++row) {
    const std::byte* from = pointer_of_lane(rows.own, rows.first_lane + row);
#pragma unroll 1
    for (int offset = lane * 4; offset < Config::Row::kCopiedBytes; offset += kWarpSize * 4) {
      copy_async<4>(rows.to + Config::tile_offset(row, offset), from + offset, ((rows.wanted >> row) & 1) != 0);
    }
  }
}

}  // namespace sparsemla::gpu::attention
