// The passes that a team makes over its row. All threads of the team call them, and all get the same results.
#pragma once

#include <cstdint>

#include "backends/cuda/sampling/storage.cuh"
#include "backends/cuda/sampling/tiles.cuh"

namespace sparsemla::gpu::sampling {

// Touches no global memory. Ends with a barrier.
__device__ __forceinline__ void prepare_survey(const RowPart& part) {
  Storage& shared = storage();
  if (threadIdx.x == 0) {
    shared.part = part;
    shared.guess = {};
    shared.surveyed = Extent{}.minima;
  }
#pragma unroll
  for (int first = 0; first < kMaxSegments; first += kThreads)
    shared.segment_keys[first + threadIdx.x] = key_of(-kInfinity);
  __syncthreads();
}

// Fills this block's stash, `segment_keys` and `surveyed`.
template <class T>
__device__ __forceinline__ void survey_part() {
  Storage& shared = storage();
  const int tiles = shared.part.tiles;
  const int stashed_tiles = shared.part.split.stashed_tiles;
  Extent tile_bests;
  float worst = kInfinity;
#pragma unroll 1
  for (int first = warp_index(); first < tiles; first += kThreads) {
    const auto local_of = [first](int lane) { return first + (kWarpSize - 1 - lane) * kWarps; };
    const int local = local_of(lane_index());
    const uint32_t pending = __ballot_sync(kAllLanes, local < tiles);
    Key offered_best = 0;
    visit_tiles<T, 4>(pending, original_tile<T>(local), [&](const PackedTile<T>& tile, int lane) {
      if (local_of(lane) < stashed_tiles) tile.store(stashed_tile<T>(local_of(lane)));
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
    if (local < tiles) {
      atomicMin(&shared.segment_keys[local >> shared.part.split.segment_shift], offered_best);
      tile_bests.include(place_of(offered_best, 0));
    }
  }
  const uint4 minima = reduce_warp<Minimum>({tile_bests.minima.x, ~key_of(worst), tile_bests.minima.z, 0});
  const uint32_t mine = lane_index() == 0 ? minima.x : lane_index() == 1 ? minima.y : minima.z;
  if (lane_index() < 3) atomicMin(&shared.surveyed.x + lane_index(), mine);
}

// For one warp, after a barrier of the team.
__device__ __forceinline__ Survey join_surveys(const Cluster& team) {
  const bool reads = lane_index() < team.size;
  const uint4 minima =
      reduce_warp<Minimum>(reads ? *team.shared_of(lane_index(), &storage().surveyed) : Extent{}.minima);
  const float best = value_of(minima.x);
  return {best, best == kInfinity ? best : value_of(~minima.y), value_of(~minima.z)};
}

__device__ __forceinline__ int segment_count() {
  return (storage().part.last_tile_of_row >> storage().part.split.segment_shift) + 1;
}

// The whole row's segments, spread over the threads of a block and ordered by their best logits.
class Segments {
 public:
  // After a barrier of the team.
  __device__ explicit Segments(const Cluster& team) {
    const uint32_t per_block = storage().part.split.segments_per_block;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const uint32_t segment = i * kThreads + threadIdx.x;
      keys_[i] = UINT32_MAX;
      if (segment >= static_cast<uint32_t>(segment_count())) continue;
      keys_[i] = team.shared_of(segment / per_block, storage().segment_keys)[segment % per_block];
    }
  }

  // A place that k logits or all candidates do not come after: the best logits of k segments, or of a few more.
  // It bisects with barriers that count, which are the block's quickest way to agree on something.
  __device__ Place bound(int k) const {
    const Storage& shared = storage();
    const int segments = segment_count();
    uint64_t low = rank_of(key_of(shared.survey.best), 0);
    uint64_t high = rank_of(key_of(shared.survey.worst_tile_best), segments - 1);
    while (low < high) {
      const uint64_t middle = (low + high) / 2;
      int count = 0;
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (i == 0 || i * kThreads < segments)
          count += __syncthreads_count(rank_of(keys_[i], i * kThreads + threadIdx.x) <= middle);
      }
      if (count >= k) high = middle;
      if (count <= k + k / 8) low = middle + 1;
    }
    const uint32_t end = (static_cast<uint32_t>(high % kMaxSegments) + 1)
                         << (shared.part.split.segment_shift + kTileBits);
    return place_of(static_cast<Key>(high / kMaxSegments), end - 1);
  }

 private:
  static constexpr int kPerThread = kMaxSegments / kThreads;

  __device__ static uint64_t rank_of(Key key, uint32_t segment) { return uint64_t{key} * kMaxSegments | segment; }

  Key keys_[kPerThread];
};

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
