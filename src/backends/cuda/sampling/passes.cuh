// The passes that a cluster makes over its row. Only the first always reads all of it. All threads of the cluster call
// them, and all get the same results.
#pragma once

#include <cstdint>

#include "backends/cuda/sampling/storage.cuh"
#include "backends/cuda/sampling/tiles.cuh"

namespace sparsemla::gpu::sampling {

// Touches no global memory. Ends with a barrier.
__device__ __forceinline__ void prepare_first_pass(const RowSlice& slice) {
  Storage& shared = storage();
  if (threadIdx.x == 0) {
    shared.slice = slice;
    shared.speculation = {};
    shared.candidates = {};
    shared.slice_stats = KeyBounds{}.minima;
  }
#pragma unroll
  for (int first = 0; first < kMaxSegments; first += kThreads)
    shared.segment_keys[first + threadIdx.x] = key_of(-kInfinity);
  __syncthreads();
}

// The raw logprobs need each tile's best logit before the adjustments.
template <class T>
__device__ __forceinline__ void keep_raw_tile_key(const PackedTile<T>& tile, int local) {
  float best = -kInfinity;
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) best = fmaxf(best, tile.value(i));
  const Key key = Minimum::of_warp(key_of(best));
  if (lane_index() == 0) adjusted_storage().raw_tile_keys()[local] = key;
}

// The first pass. Fills this CTA's tile cache, `segment_keys` and `slice_stats`.
template <class T>
__device__ __forceinline__ void first_pass() {
  Storage& shared = storage();
  const int tiles = shared.slice.tiles;
  const int cached_tiles = shared.slice.partition.cached_tiles;
  KeyBounds tile_bests;
  float worst = kInfinity;
#pragma unroll 1
  for (int first = warp_index(); first < tiles; first += kThreads) {
    const auto local_of = [first](int lane) { return first + (kWarpSize - 1 - lane) * kWarps; };
    const int local = local_of(lane_index());
    const uint32_t pending = __ballot_sync(kAllLanes, local < tiles);
    Key lane_tile_best = 0;
    visit_tiles<T, 4 - kFewerInFlight<T>>(pending, original_tile<T>(local), [&](const PackedTile<T>& tile, int lane) {
      if (local_of(lane) < cached_tiles) tile.store(cached_tile<T>(local_of(lane)));
      if constexpr (kIsAdjusted<T>) {
        if (adjusted_storage().sums_raw_tiles) keep_raw_tile_key(tile, local_of(lane));
      }
      const uint32_t hidden = hidden_values<T>(local_of(lane));
      float best = -kInfinity;
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) {
        const float value = visible_value(tile, hidden, i);
        best = fmaxf(best, value);
        worst = fminf(worst, __fmaf_rn(value, 0.0F, value));  // An infinity becomes NaN, which fminf passes over.
      }
      const Key key = Minimum::of_warp(key_of(best));
      if (lane_index() == lane) lane_tile_best = key;
    });
    if (local < tiles) {
      atomicMin(&shared.segment_keys[local >> shared.slice.partition.segment_shift], lane_tile_best);
      tile_bests.include(make_sort_key(lane_tile_best, 0));
    }
  }
  const uint4 minima = reduce_warp<Minimum>({tile_bests.minima.x, ~key_of(worst), tile_bests.minima.z, 0});
  const uint32_t mine = lane_index() == 0 ? minima.x : lane_index() == 1 ? minima.y : minima.z;
  if (lane_index() < 3) atomicMin(&shared.slice_stats.x + lane_index(), mine);
}

// For one warp, after a barrier of the cluster.
__device__ __forceinline__ RowStats reduce_stats(const Cluster& cluster, const uint4* slice_stats) {
  const bool reads = lane_index() < cluster.size;
  const uint4 minima = reduce_warp<Minimum>(reads ? *cluster.shared_of(lane_index(), slice_stats) : KeyBounds{}.minima);
  const float best = value_of(minima.x);
  return {best, best == kInfinity ? best : value_of(~minima.y), value_of(~minima.z)};
}

__device__ __forceinline__ int segment_count() {
  return (storage().slice.last_tile_of_row >> storage().slice.partition.segment_shift) + 1;
}

// The best keys of up to kMaxSegments parts of the row, spread over the threads of a CTA.
class Maxima {
 public:
  // They are ordered by key, and then by index.
  struct Maximum {
    Key key;
    uint32_t index;
  };

  template <class KeyAt>
  __device__ Maxima(int count, KeyAt key_of_part) : count_(count) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const uint32_t index = i * kThreads + threadIdx.x;
      keys_[i] = index < static_cast<uint32_t>(count) ? key_of_part(index) : UINT32_MAX;
    }
  }

  // A point in that order with `least` to `most` maxima up to it, or `last` if that comes sooner. It bisects with
  // __syncthreads_count, the fastest CTA-wide count.
  __device__ Maximum bisect(int least, int most, Maximum last) const {
    uint64_t low = order(key_of(storage().stats.best), 0);
    uint64_t high = order(last.key, last.index);
    while (low < high) {
      const uint64_t middle = (low + high) / 2;
      int count = 0;
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (i == 0 || i * kThreads < count_)
          count += __syncthreads_count(order(keys_[i], i * kThreads + threadIdx.x) <= middle);
      }
      if (count >= least) high = middle;
      if (count <= most) low = middle + 1;
    }
    return {static_cast<Key>(high / kMaxSegments), static_cast<uint32_t>(high % kMaxSegments)};
  }

 private:
  static constexpr int kPerThread = kMaxSegments / kThreads;

  __device__ static uint64_t order(Key key, uint32_t index) { return uint64_t{key} * kMaxSegments | index; }

  int count_;
  Key keys_[kPerThread];
};

// After a barrier of the cluster.
__device__ __forceinline__ Maxima segment_maxima(const Cluster& cluster) {
  const uint32_t per_cta = storage().slice.partition.segments_per_cta;
  return Maxima(segment_count(), [&](uint32_t segment) {
    return cluster.shared_of(segment / per_cta, storage().segment_keys)[segment % per_cta];
  });
}

// After the first pass: fills `stats` and returns the segments' maxima. Starts and ends with a barrier.
__device__ __forceinline__ Maxima share_first_pass(const Cluster& cluster) {
  Storage& shared = storage();
  cluster.sync_shared();
  const Maxima segments = segment_maxima(cluster);
  if (warp_index() == 0) {
    const RowStats stats = reduce_stats(cluster, &shared.slice_stats);
    if (threadIdx.x == 0) shared.stats = stats;
  }
  __syncthreads();
  return segments;
}

// A sort key that the maxima of the `least` to `most` best segments do not come after.
__device__ __forceinline__ SortKey segment_bound(const Maxima& segments, int least, int most) {
  const Storage& shared = storage();
  const auto [key, segment] =
      segments.bisect(least, most, {key_of(shared.stats.worst_tile_best), static_cast<uint32_t>(segment_count() - 1)});
  return make_sort_key(key, ((segment + 1) << (shared.slice.partition.segment_shift + kTileBits)) - 1);
}

// The mass of the members of a window that starts with the row's best.
template <class T>
__device__ __forceinline__ Mass sum_row_mass(Window window, MassFunction mass_fn) {
  Mass mass = 0;
  const auto add_member = [&](SortKey sort_key) { mass += mass_fn.mass(value_at(sort_key)); };
  scan_slice<T>(window, add_member, [&](const Tile<T>& tile) {
    Limbs sum;
#pragma unroll
    for (const float value : tile.values) {
      const Limbs limbs = mass_fn.limbs(value);
      if (value >= tile.floor) sum = {sum.high + limbs.high, sum.low + limbs.low};
    }
    mass += sum.mass();
  });
  return storage().reducer.sum(Cluster::current(), mass);
}

// Fills the root histogram for such a window. A conditional atomic costs a branch, so every logit adds, with a mass of
// 0 if it is outside the window. Atomics on one address are serialised, so each lane has its own tail bin until they
// are joined.
template <class T>
__device__ __forceinline__ void bin_row_by_value(Window window, ValueBins bins) {
  const MassFunction mass_fn = storage().search.mass_fn;
  Histogram& histogram = storage().root;
  histogram.clear();
  __syncthreads();
  const int last_bin = bins.tail() + lane_index();
  const auto add_member = [&](SortKey sort_key) {
    histogram.add(bins.bin(value_at(sort_key), last_bin), mass_fn.mass(value_at(sort_key)));
  };
  scan_slice<T, 2>(window, add_member, [&](const Tile<T>& tile) {
    constexpr int kAtOnce = kIsAdjusted<T> ? kLaneValues / 2 : kLaneValues;  // As the registers allow.
#pragma unroll
    for (int first = 0; first < kLaneValues; first += kAtOnce) {
      int chosen[kAtOnce];
      Limbs masses[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float value = tile.values[first + i];
        chosen[i] = bins.bin(value, last_bin);
        masses[i] = mass_fn.limbs(value, value >= tile.floor);
      }
      histogram.add(chosen, masses);
    }
  });
  __syncthreads();
  if (warp_index() == 0) histogram.join_run(bins.tail());
  histogram.finalize(Cluster::current());
}

// Bins hold whole tiles, so the members of a window of one value are counted by the warp and added at once.
template <class T>
__device__ __forceinline__ void bin_row_by_radix(Window window, Histogram& histogram) {
  histogram.clear();
  __syncthreads();
  const RadixBins bins(window, kTileBits);
  const auto add_member = [&](SortKey sort_key) { histogram.add(bins.bin(sort_key), mass_at(sort_key)); };
  scan_slice<T>(window, add_member, [&](const Tile<T>& tile) {
    if (window.is_one_value()) {
      const uint32_t count = Sum::of_warp(__popc(tile.members()));
      const SortKey sort_key = make_sort_key(key_at(window.first), tile.start);
      if (lane_index() == 0) histogram.add(bins.bin(sort_key), count * mass_at(sort_key));
    } else {
      tile.for_each_sort_key(tile.members(), add_member);
    }
  });
  histogram.finalize(Cluster::current());
}

// Appends every CTA's local list to this CTA's list, with one warp for each. Reads of distributed shared memory are
// slow and queue up, so a warp reads its first entries together with their count, and no two warps read the same.
__device__ __forceinline__ uint32_t pull_local_lists(const Cluster& cluster) {
  static_assert(kWarps >= kMaxClusterSize);
  Storage& shared = storage();
  if (warp_index() < cluster.size) {
    const Storage& other = *cluster.shared_of(warp_index(), &shared);
    const uint32_t count = other.gathered;
    SortKey sort_key = other.local_list[lane_index()];
    const uint32_t begin = __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(&shared.pulled, count) : 0, 0);
#pragma unroll 1
    for (uint32_t entry = lane_index(); entry < count && begin + count <= kListCapacity; entry += kWarpSize) {
      if (entry >= kWarpSize) sort_key = other.local_list[entry];
      shared.list[begin + entry] = sort_key;
    }
  }
  cluster.sync_shared();
  return shared.pulled;
}

// Copies the members of a window that has some to the list of every CTA. If they do not fit, it returns a tighter
// window with the same members.
template <class T>
__device__ __forceinline__ Members gather_row(Window window) {
  Storage& shared = storage();
  if (threadIdx.x == 0) shared.gathered = shared.pulled = 0;
  __syncthreads();
  const Cluster cluster = Cluster::current();
  SortKey* local_list = cluster.alone() ? shared.list : shared.local_list;
  KeyBounds bounds;
  const auto store = [&](SortKey sort_key, uint32_t index) {
    bounds.include(sort_key);
    if (index < kListCapacity) local_list[index] = sort_key;
  };
  const auto append = [&](SortKey sort_key) { store(sort_key, atomicAdd(&shared.gathered, 1)); };
  scan_slice<T>(window, append, [&](const Tile<T>& tile) {
    const uint32_t members = tile.members();
    if (members == 0) return;
    uint32_t index = atomicAdd(&shared.gathered, __popc(members));
    tile.for_each_sort_key(members, [&](SortKey sort_key) { store(sort_key, index++); });
  });
  cluster.sync_shared();
  const uint32_t total = cluster.alone() ? shared.gathered : pull_local_lists(cluster);
  if (total > kListCapacity) {
    return {window.intersect(KeyBounds{shared.reducer.reduce<Minimum>(cluster, bounds.minima)}.window()), 0};
  }
  return {window, max(static_cast<int>(total), 1)};  // Ends the search even if another stream has changed the row.
}

}  // namespace sparsemla::gpu::sampling
