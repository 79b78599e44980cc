// Lists the items that a cut keeps, in their own order, by prefix sums. No result depends on the order of atomics.
#pragma once

#include <cstdint>

#include "backends/cuda/common/selection/radix_search.cuh"

namespace sparsemla::gpu::selection {

// What a thread block keeps of one tile: results `first` to `first + count` of the row.
struct Kept {
  int32_t first;
  int32_t count;
  int32_t tile_first;
  const uint16_t* offsets;

  __device__ int32_t item(int32_t index) const { return tile_first + offsets[index]; }
};

// Two counts of up to a tile's 32768 items, so that one scan serves both.
struct CountPair {
  uint32_t packed;

  __device__ static CountPair of(uint32_t sure_bits, uint32_t tied_bits) {
    return {static_cast<uint32_t>(__popc(sure_bits) + __popc(tied_bits) * 0x10000)};
  }
  __device__ int32_t sure() const { return static_cast<int32_t>(packed & 0xFFFF); }
  __device__ int32_t tied() const { return static_cast<int32_t>(packed >> 16); }
  __device__ int32_t kept(int32_t ties) const { return sure() + min(tied(), ties); }
};

// Returns the sum over the lower threads of the block.
__device__ __forceinline__ CountPair scan_block(CountPair mine, uint32_t* warp_sums, CountPair& total) {
  const uint32_t through_mine = warp_prefix_sum(mine.packed);
  if (lane_index() == kWarpSize - 1) warp_sums[warp_index()] = through_mine;
  __syncthreads();
  const uint32_t sum = lane_index() < blockDim.x / kWarpSize ? warp_sums[lane_index()] : 0;
  total = {__reduce_add_sync(kAllLanes, sum)};
  return {__reduce_add_sync(kAllLanes, lane_index() < warp_index() ? sum : 0) + through_mine - mine.packed};
}

__device__ __forceinline__ uint32_t lowest_set_bits(uint32_t bits, int32_t count) {
  if (count <= 0) return 0;
  while (__popc(bits) > count) bits &= ~(0x80000000 >> __clz(static_cast<int>(bits)));
  return bits;
}

// Stages the kept items of the loaded tile, uses up the cut's ties, and returns how many items it staged.
template <class Items>
__device__ int32_t stage(const Tile<Items>& tile, int32_t first, Cut<typename Items::Key>& cut, uint32_t* warp_sums) {
  const Range own = tile.own_items(first);
  uint32_t bits = tile.at_least(first, own, cut.lowest);
  uint32_t tied = 0;
  if (cut.splits_ties) {
    tied = bits & ~(cut.highest + 1 != 0 ? tile.at_least(first, own, cut.highest + 1) : 0);
    bits &= ~tied;
  }
  CountPair total{};
  const CountPair before = scan_block(CountPair::of(bits, tied), warp_sums, total);
  if (cut.splits_ties) bits |= lowest_set_bits(tied, cut.ties - before.tied());
  uint16_t* next = tile.staging() + before.kept(cut.ties);
#pragma unroll 1
  for (; bits != 0; bits &= bits - 1) *next++ = static_cast<uint16_t>(own.begin + __ffs(static_cast<int>(bits)) - 1);
  __syncthreads();
  const int32_t count = total.kept(cut.ties);
  cut.ties = max(cut.ties - total.tied(), 0);
  return count;
}

// All threads call `sink(Kept)` once a tile. Returns how many items this rank and the lower ones keep.
template <class Items, class Sink>
__device__ int32_t compact(const Tile<Items>& tile, Cut<typename Items::Key> cut, uint32_t* warp_sums,
                           const Sink& sink) {
#pragma unroll 1
  for (int32_t first = 0; first < tile.end(); first += tile.capacity()) {
    if (!cut.tile_is_loaded) {
      if (first != 0) __syncthreads();
      tile.load(first, [](typename Items::Key) {});
      __syncthreads();
    }
    const int32_t count = stage(tile, first, cut, warp_sums);
    sink(Kept{cut.first, count, first, tile.staging()});
    cut.first += count;
  }
  return cut.first;
}

}  // namespace sparsemla::gpu::selection
