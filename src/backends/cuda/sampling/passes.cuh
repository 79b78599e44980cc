// The passes that a cluster makes over its row. Only the first always reads all of it. All threads of the cluster call
// them, and all get the same results.
#pragma once

#include <cstdint>

#include "backends/cuda/sampling/raw_sums.cuh"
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
    shared.gathered = shared.pulled = shared.tiles_listed = 0;
    shared.slice_stats = KeyBounds{}.minima;
  }
#pragma unroll
  for (int first = 0; first < kMaxSegments; first += kThreads)
    shared.segment_keys[first + threadIdx.x] = key_of(-kInfinity);
  __syncthreads();
}

// Keeps the memory busy while the row's parameters are read, with a line for each thread.
template <class T>
__device__ __forceinline__ void prefetch_slice(const T* row, int32_t vocabulary) {
  const RowSlice& slice = storage().slice;
  const int offset = threadIdx.x * (128 / sizeof(T));
  const int32_t column = slice.first_tile * kTileSize + offset;
  if (offset < slice.tiles * kTileSize && column < vocabulary) ptx::prefetch_l2(row + column);
}

// The first pass. Fills this CTA's tile cache, `segment_keys` and `slice_stats`.
template <class T>
__device__ __forceinline__ void first_pass() {
  Storage& shared = storage();
  const int tiles = shared.slice.tiles;
  const int cached_tiles = shared.slice.partition.cached_tiles;
  KeyBounds tile_bests;
  RawSums<T> raw_sums;
  float worst = kInfinity;
#pragma unroll 1
  for (int first = warp_index(); first < tiles; first += kThreads) {
    const auto local_of = [first](int lane) { return first + (kWarpSize - 1 - lane) * kWarps; };
    const int local = local_of(lane_index());
    const uint32_t pending = __ballot_sync(kAllLanes, local < tiles);
    Key lane_tile_best = 0;
    visit_tiles<T, 4 - kFewerInFlight<T>>(pending, original_tile<T>(local), [&](const PackedTile<T>& tile, int lane) {
      if (local_of(lane) < cached_tiles) tile.store(cached_tile<T>(local_of(lane)));
      raw_sums.add(tile, local_of(lane));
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
  raw_sums.finish();
  const uint4 minima = reduce_warp<Minimum>({tile_bests.minima.x, ~key_of(worst), tile_bests.minima.z, 0});
  const uint32_t mine = lane_index() == 0 ? minima.x : lane_index() == 1 ? minima.y : minima.z;
  if (lane_index() < 4) atomicMin(&shared.slice_stats.x + lane_index(), lane_index() < 3 ? mine : key_of(kInfinity));
}

// For one warp, after a barrier of the cluster.
__device__ __forceinline__ RowStats reduce_stats(const Cluster& cluster, const uint4* slice_stats) {
  const bool reads = lane_index() < cluster.size;
  const uint4 minima = reduce_warp<Minimum>(reads ? *cluster.shared_of(lane_index(), slice_stats) : KeyBounds{}.minima);
  const float best = value_of(minima.x);
  return {best, best == kInfinity ? best : value_of(~minima.y), value_of(~minima.z), value_of(minima.w)};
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

  // A key with `least` to `most` maxima up to it, by one histogram of their values. It gives 0 if no bin ends there.
  __device__ Key count_off(int least, int most) const {
    constexpr int kShift = 2;
    constexpr int kLaneBins = (kBins >> kShift) / kWarpSize;
    constexpr float kMostDepth = 31.0F;
    uint32_t* counts = storage().maxima_counts;
    const RowStats& stats = storage().stats;
    if (stats.best == kInfinity) return 0;
    if (threadIdx.x < kBins >> kShift) counts[threadIdx.x] = 0;
    const ValueBins bins(stats.best, fmaxf(stats.worst_tile_best, stats.best - kMostDepth));
    __syncthreads();
#pragma unroll
    for (const Key key : keys_) {
      const int bin = bins.bin(value_of(key), bins.tail());
      if (bin < bins.tail()) atomicAdd(&counts[bin >> kShift], 1);
    }
    __syncthreads();
    int through[kLaneBins];
#pragma unroll
    for (int i = 0; i < kLaneBins; ++i)
      through[i] = (i > 0 ? through[i - 1] : 0) + counts[lane_index() * kLaneBins + i];
    const int before = warp_prefix_sum(through[kLaneBins - 1]) - through[kLaneBins - 1];
    int too_few = 0;
#pragma unroll
    for (const int count : through) too_few += count < least - before ? 1 : 0;
    const int chosen = warp_sum(too_few);
    const int end = (chosen + 1) << kShift;
    if (end > bins.tail()) return 0;
    const int own = chosen - lane_index() * kLaneBins;
    int count = 0;
#pragma unroll
    for (int i = 0; i < kLaneBins; ++i) count = i == own ? before + through[i] : count;
    return __any_sync(kAllLanes, count > most) ? 0 : key_of(bins.edge(end)) - 1;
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

// After a barrier of the cluster. It reads none unless they are `wanted`.
__device__ __forceinline__ Maxima segment_maxima(const Cluster& cluster, bool wanted) {
  const uint32_t per_cta = storage().slice.partition.segments_per_cta;
  return Maxima(wanted ? segment_count() : 0, [&](uint32_t segment) {
    return cluster.shared_of(segment / per_cta, storage().segment_keys)[segment % per_cta];
  });
}

// After the first pass and a barrier of the cluster: fills `stats`. Ends with a barrier.
__device__ __forceinline__ void share_stats(const Cluster& cluster) {
  if (warp_index() == kWarps - 1) {
    const RowStats stats = reduce_stats(cluster, &storage().slice_stats);
    if (lane_index() == 0) storage().stats = stats;
  }
  __syncthreads();
}

// A sort key that the maxima of the `least` to `most` best segments do not come after.
__device__ __forceinline__ SortKey segment_bound(const Maxima& segments, int least, int most) {
  const Storage& shared = storage();
  if (const Key key = segments.count_off(least, most); key != 0) return make_sort_key(key, kLastPosition);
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
    constexpr int kAtOnce = kLaneValues / 2;  // As the registers allow.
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

// Where a CTA collects members. `gathered` and `pulled` must start at 0.
__device__ __forceinline__ SortKey* own_list() {
  return Cluster::current().alone() ? storage().list : storage().local_list;
}

__device__ __forceinline__ void append_to_list(SortKey sort_key) {
  if (const uint32_t index = atomicAdd(&storage().gathered, 1); index < kListCapacity) own_list()[index] = sort_key;
}

// Returns how many members the cluster has collected, which are in this CTA's list if they fit. Reads of distributed
// shared memory are slow and queue up, so one warp reads each CTA's first entries together with their count. Starts and
// ends with a barrier, and other CTAs may still be reading after it.
__device__ __forceinline__ uint32_t join_lists() {
  static_assert(kWarps >= kMaxClusterSize);
  Storage& shared = storage();
  const Cluster cluster = Cluster::current();
  cluster.sync_shared();
  if (cluster.alone()) return shared.gathered;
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
  __syncthreads();
  return shared.pulled;
}

// The halves of the barrier after which no CTA reads another's memory. The work between them hides it.
__device__ __forceinline__ void arrive_after_reading() { Cluster::current().announce_start(); }
__device__ __forceinline__ void await_readers() { Cluster::current().await_start(); }

// Copies the members of a window that has some to the list of every CTA. If they do not fit, it returns a tighter
// window with the same members.
template <class T>
__device__ __forceinline__ Members gather_row(Window window) {
  Storage& shared = storage();
  if (threadIdx.x == 0) shared.gathered = shared.pulled = 0;
  __syncthreads();
  const Cluster cluster = Cluster::current();
  SortKey* local_list = own_list();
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
  const uint32_t total = join_lists();
  if (!cluster.alone()) cluster.sync_shared();
  if (total > kListCapacity) {
    return {window.intersect(KeyBounds{shared.reducer.reduce<Minimum>(cluster, bounds.minima)}.window()), 0};
  }
  return {window, max(static_cast<int>(total), 1)};  // Ends the search even if another stream has changed the row.
}

}  // namespace sparsemla::gpu::sampling
