// The passes that a team makes over its row. All threads of the team call them, and all get the same results.
#pragma once

#include <cstdint>

#include "backends/cuda/sampling/storage.cuh"
#include "backends/cuda/sampling/tiles.cuh"

namespace sparsemla::gpu::sampling {

// The mass of the members of a window that starts with the row's best.
template <class T>
__device__ __forceinline__ Mass weigh_row(Window window, Weigher weigher) {
  Mass mass = 0;
  scan_row<T>(window, [&](const Tile<T>& tile) {
    Limbs sum;
#pragma unroll
    for (const float value : tile.values) {
      const Limbs limbs = weigher.limbs(value);
      if (value >= tile.floor) sum = {sum.high + limbs.high, sum.low + limbs.low};
    }
    mass += sum.mass();
  });
  return storage().reducer.sum(Cluster::current(), mass);
}

// Fills the root histogram for such a window. An atomic addition under a condition costs a branch, so every logit
// makes one, of 0 if it is outside the window. Lanes that add to one bin take turns, so the tail starts as a run of
// bins.
template <class T>
__device__ __forceinline__ void bin_row_by_value(Window window, ValueBins bins) {
  const Weigher weigher = storage().search.weigher;
  Histogram& histogram = storage().root;
  histogram.clear();
  __syncthreads();
  const int last_bin = bins.tail() + lane_index();
  scan_row<T>(window, [&](const Tile<T>& tile) {
    int chosen[kLaneValues];
    Limbs masses[kLaneValues];
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      const float value = tile.values[i];
      chosen[i] = bins.bin(value, last_bin);
      masses[i] = weigher.limbs(value, value >= tile.floor);
    }
    histogram.add(chosen, masses);
  });
  __syncthreads();
  if (warp_index() == 0) histogram.join_run(bins.tail());
  histogram.seal(Cluster::current());
}

// Bins hold whole tiles, so the members of a window of one value are counted by the warp and added at once.
template <class T>
__device__ __forceinline__ void bin_row_by_place(Window window, Histogram& histogram) {
  histogram.clear();
  __syncthreads();
  const PlaceBins bins(window, kTileBits);
  scan_row<T>(window, [&](const Tile<T>& tile) {
    if (window.is_one_value()) {
      const uint32_t count = Sum::of_warp(__popc(tile.members()));
      const Place place = place_of(key_at(window.first), tile.start);
      if (lane_index() == 0) histogram.add(bins.bin(place), count * mass_at(place));
    } else {
      tile.for_each_place(tile.members(), [&](Place place) { histogram.add(bins.bin(place), mass_at(place)); });
    }
  });
  histogram.seal(Cluster::current());
}

// Appends every block's outbox to this block's list, a warp for each. Reads from other blocks are slow and queue up,
// so a warp reads its first entries along with their number, and no two warps read the same.
__device__ __forceinline__ uint32_t pull_outboxes(const Cluster& team) {
  static_assert(kWarps >= kMaxClusterSize);
  Storage& shared = storage();
  if (warp_index() < team.size) {
    const Storage& other = *team.shared_of(warp_index(), &shared);
    const uint32_t count = other.gathered;
    Place place = other.outbox[lane_index()];
    const uint32_t begin = __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(&shared.pulled, count) : 0, 0);
#pragma unroll 1
    for (uint32_t entry = lane_index(); entry < count && begin + count <= kListCapacity; entry += kWarpSize) {
      if (entry >= kWarpSize) place = other.outbox[entry];
      shared.list[begin + entry] = place;
    }
  }
  team.sync_shared();
  return shared.pulled;
}

// Copies the members of a window that has some to the list of every block. If they do not fit, it returns a tighter
// window with the same members.
template <class T>
__device__ __forceinline__ Members gather_row(Window window) {
  Storage& shared = storage();
  if (threadIdx.x == 0) shared.gathered = shared.pulled = 0;
  __syncthreads();
  const Cluster team = Cluster::current();
  Place* outbox = team.alone() ? shared.list : shared.outbox;
  Extent extent;
  scan_row<T>(window, [&](const Tile<T>& tile) {
    const uint32_t members = tile.members();
    if (members == 0) return;
    uint32_t slot = atomicAdd(&shared.gathered, __popc(members));
    tile.for_each_place(members, [&](Place place) {
      extent.include(place);
      if (slot < kListCapacity) outbox[slot++] = place;
    });
  });
  team.sync_shared();
  const uint32_t total = team.alone() ? shared.gathered : pull_outboxes(team);
  if (total > kListCapacity) {
    return {window.intersect(Extent{shared.reducer.reduce<Minimum>(team, extent.minima)}.window()), 0};
  }
  return {window, max(static_cast<int>(total), 1)};  // Ends the search even if another stream has changed the row.
}

}  // namespace sparsemla::gpu::sampling
