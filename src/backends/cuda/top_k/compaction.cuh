// Lists the items that a cut keeps, in their own order, by prefix sums. No result depends on the order of atomics.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/top_k/search.cuh"

namespace sparsemla::gpu::selection {

// What a thread block keeps of one tile: results `first` to `first + count` of the row.
struct Kept {
  int32_t first;
  int32_t count;
  int32_t tile_first;
  const uint16_t* offsets;

  __device__ int32_t item(int32_t index) const { return tile_first + offsets[index]; }
};

// It lives in shared memory. A barrier separates two scans.
class BlockScan {
 public:
  // Returns the sum over the lower threads of the block.
  __device__ int32_t before(int32_t mine, int32_t& total) {
    const int32_t through_mine = warp_prefix_sum(mine);
    if (lane_index() == kWarpSize - 1) warp_sums_[warp_index()] = through_mine;
    __syncthreads();
    const int32_t sum = lane_index() < kThreads / kWarpSize ? warp_sums_[lane_index()] : 0;
    total = warp_sum(sum);
    return warp_sum(lane_index() < warp_index() ? sum : 0) + through_mine - mine;
  }

 private:
  int32_t warp_sums_[kThreads / kWarpSize];
};

// Adds the block's first `ties` tied items to `kept`, and returns how many ties are left for the next tile.
__device__ __forceinline__ int32_t keep_ties(const Marks& tied, int32_t ties, BlockScan& scan, Marks& kept) {
  int32_t total = 0;
  const int32_t allowed = ties - scan.before(tied.count(), total);
  __syncthreads();
  uint64_t bits = allowed > 0 ? uint64_t{tied.high} << 32 | tied.low : 0;
  while (bits != 0 && __popcll(bits) > allowed) bits &= ~(uint64_t{1} << (63 - __clzll(static_cast<long long>(bits))));
  kept.low |= static_cast<uint32_t>(bits);
  kept.high |= static_cast<uint32_t>(bits >> 32);
  return max(ties - total, 0);
}

// All threads call `sink(Kept)` once a tile. Returns how many items this rank and the lower ones keep.
template <class Items, class Sink>
__device__ int32_t compact(const CodeTile<Items>& tile, const Search<Items>& search, Cut cut, BlockScan& scan,
                           const Sink& sink) {
#pragma unroll 1
  for (int32_t first = 0; first < tile.end(); first += kTileItems) {
    search.recall(first, cut.code);
    Marks kept = tile.mark_above(first, cut.code);
    if (cut.ties > 0) cut.ties = keep_ties(tile.mark_equal(first, cut.code), cut.ties, scan, kept);
    int32_t count = 0;
    kept.list(0, tile.staging() + scan.before(kept.count(), count));
    __syncthreads();
    sink(Kept{cut.first, count, first, tile.staging()});
    cut.first += count;
  }
  return cut.first;
}

}  // namespace sparsemla::gpu::selection
