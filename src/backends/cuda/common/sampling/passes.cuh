// The passes that a team makes over its row. All threads of the team call them, and all get the same results.
#pragma once

#include <cstdint>

#include "backends/cuda/common/sampling/storage.cuh"
#include "backends/cuda/common/sampling/tiles.cuh"

namespace sparsemla::gpu::sampling {

// The only pass that always reads the whole row. It leaves each segment's best key in `segment_keys`.
template <class T>
__device__ __forceinline__ Survey survey_row(const Team& team) {
  const RowPart& part = storage().part;
  Extent tile_bests;
  float worst = kInfinity;
  wait_for_copies<0>();
#pragma unroll 1
  for (int round = 0; round * kThreads < part.tiles; ++round) {
    const int local = round * kThreads + (kWarpSize - 1 - lane_index()) * kWarps + warp_index();
    const bool exists = local < part.tiles;
    Key offered_best = 0;
    visit_tiles<T, 4>(
        __ballot_sync(kAllLanes, exists), tile_address<T>(local), [&](const PackedTile<T>& tile, int lane) {
          float best = -kInfinity;
#pragma unroll
          for (int i = 0; i < kLaneValues; ++i) {
            const float value = tile.value(i);
            best = fmaxf(best, value);
            worst = fminf(worst, __fmaf_rn(value, 0.0F, value));  // An infinity becomes NaN, which fminf passes over.
          }
          const Key key = Minimum::of_warp(key_of(best));
          if (lane_index() == lane) offered_best = key;
        });
    if (exists) {
      atomicMin(&storage().segment_keys[local >> part.split.segment_shift], offered_best);
      tile_bests.include(place_of(offered_best, 0));
    }
  }
  const uint4 minima =
      storage().reducer.reduce<Minimum>(team, {tile_bests.minima.x, ~key_of(worst), tile_bests.minima.z, 0});
  const float best = value_of(minima.x);
  return {best, best == kInfinity ? best : value_of(~minima.y), value_of(~minima.z)};
}

__device__ __forceinline__ int segment_count() {
  return (storage().part.last_tile_of_row >> storage().part.split.segment_shift) + 1;
}

// Lists the row's segments, each as the last place that its best value could have. A barrier must follow.
__device__ __forceinline__ Members list_segments() {
  Storage& shared = storage();
  const Split split = shared.part.split;
#pragma unroll 1
  for (int segment = threadIdx.x; segment < segment_count(); segment += kThreads) {
    const Key* keys = Team::of_cluster().shared_of(segment / split.segments_per_block, shared.segment_keys);
    const uint32_t end = (segment + 1) << (split.segment_shift + kTileBits);
    shared.list[segment] = place_of(keys[segment % split.segments_per_block], end - 1);
  }
  return {{0, UINT64_MAX}, segment_count()};
}

// The mass of the members of a window that starts with the row's best.
template <class T>
__device__ __forceinline__ Mass weigh_row(Window window) {
  const Weigher weigher = storage().search.weigher;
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
  return storage().reducer.sum(Team::of_cluster(), mass);
}

// Fills the root histogram for such a window. An atomic addition under a condition costs a branch, so every logit
// makes one: those of the tail to one spare bin, and those outside the window to the other.
template <class T>
__device__ __forceinline__ void bin_row_by_value(Window window, ValueBins bins) {
  const Weigher weigher = storage().search.weigher;
  Histogram& histogram = storage().root;
  histogram.clear();
  __syncthreads();
  const float tail_edge = bins.edge(bins.tail());
  scan_row<T>(window, [&](const Tile<T>& tile) {
    int chosen[kLaneValues];
    Mass masses[kLaneValues];
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      const float value = tile.values[i];
      const int spare = value >= tile.floor ? Histogram::spare_bin(0) : Histogram::spare_bin(1);
      chosen[i] = value > tail_edge ? bins.bin(value) : spare;
      masses[i] = weigher.mass(value);
    }
    histogram.add(chosen, masses);
  });
  __syncthreads();
  if (warp_index() == 0) {
    const Mass tail = warp_sum(histogram.own_mass(Histogram::spare_bin(0)));
    if (lane_index() == 0) histogram.add(bins.tail(), tail);
  }
  histogram.seal(Team::of_cluster());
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
  histogram.seal(Team::of_cluster());
}

// Copies all outboxes to this block's list. Lane r holds where block r's members begin and end in it.
__device__ __forceinline__ void pull_outboxes(const Team& team, uint32_t begin, uint32_t end, uint32_t total) {
  Storage& shared = storage();
#pragma unroll 1
  for (uint32_t slot = threadIdx.x; slot - lane_index() < total; slot += kThreads) {
    int rank = 0;
#pragma unroll
    for (int step = kMaxTeamSize / 2; step > 0; step /= 2) {
      if (slot >= __shfl_sync(kAllLanes, end, rank + step - 1)) rank += step;
    }
    const uint32_t offset = slot - __shfl_sync(kAllLanes, begin, rank);
    if (slot < total) shared.list[slot] = team.shared_of(rank, shared.outbox)[offset];
  }
  team.sync_shared();
}

// Copies the members of a window that has some to the list of every block. If they do not fit, it returns a tighter
// window with the same members.
template <class T>
__device__ __forceinline__ Members gather_row(Window window) {
  Storage& shared = storage();
  if (threadIdx.x == 0) shared.gathered = 0;
  __syncthreads();
  Extent extent;
  scan_row<T>(window, [&](const Tile<T>& tile) {
    const uint32_t members = tile.members();
    if (members == 0) return;
    uint32_t slot = atomicAdd(&shared.gathered, __popc(members));
    tile.for_each_place(members, [&](Place place) {
      extent.include(place);
      if (slot < kListCapacity) shared.outbox[slot++] = place;
    });
  });
  const Team team = Team::of_cluster();
  team.sync_shared();
  const uint32_t count = lane_index() < team.size ? *team.shared_of(lane_index(), &shared.gathered) : 0;
  const uint32_t total = Sum::of_warp(count);
  if (total > kListCapacity) {
    return {window.intersect(Extent{shared.reducer.reduce<Minimum>(team, extent.minima)}.window()), 0};
  }
  const uint32_t end = warp_prefix_sum(count);
  pull_outboxes(team, end - count, end, total);
  return {window, max(static_cast<int>(total), 1)};  // Ends the search even if another stream has changed the row.
}

}  // namespace sparsemla::gpu::sampling
