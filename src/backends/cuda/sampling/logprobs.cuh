// A token's logprob and rank, and a row's best tokens. All threads of the cluster take part.
#pragma once

#include <cfloat>
#include <cstdint>

#include "backends/cuda/sampling/adjusted_storage.cuh"
#include "backends/cuda/sampling/choose.cuh"
#include "core/limits.h"

namespace sparsemla::gpu::sampling {

// The mass of the best logit, for any vocabulary that the adjusted kernel takes.
inline constexpr float kUnitMass = 0x1p40F;
static_assert(kMaxAdjustedVocabulary < 1 << 23);

// After the first pass. Each warp reads the keys of its own tiles.
__device__ __forceinline__ void collect_raw_stats() {
  AdjustedStorage& adjusted = adjusted_storage();
  __syncwarp();
  KeyBounds bounds;
#pragma unroll 1
  for (int tile = warp_index() + lane_index() * kWarps; tile < storage().slice.tiles; tile += kThreads) {
    bounds.include(make_sort_key(adjusted.raw_tile_keys()[tile], 0));
  }
  const uint4 minima = reduce_warp<Minimum>(bounds.minima);
  if (lane_index() == 0) {
    atomicMin(&adjusted.raw_stats.x, minima.x);
    atomicMin(&adjusted.raw_stats.z, minima.z);
  }
}

// The best raw key of a segment of the CTA whose tile keys these are.
__device__ __forceinline__ Key raw_segment_key(const Key* tile_keys, uint32_t segment) {
  static_assert(kMaxAdjustedVocabulary + kTileSize <= 2 * kMaxSegments * kTileSize);
  const int shift = storage().slice.partition.segment_shift;
  return min(tile_keys[segment << shift], tile_keys[((segment + 1) << shift) - 1]);
}

// Makes the passes see the raw logits, at temperature 1. Call it after a barrier; it ends with one.
__device__ __forceinline__ void switch_to_raw_logits(int32_t vocabulary) {
  Storage& shared = storage();
  AdjustedStorage& adjusted = adjusted_storage();
  if (warp_index() == 0) {
    const RowStats stats = reduce_stats(Cluster::current(), &adjusted.raw_stats);
    if (threadIdx.x == 0) {
      shared.stats = stats;
      shared.filters.temperature = 1.0F;
      shared.filters.softmax = MassFunction::softmax(1.0F, vocabulary);
      shared.candidates.replace_slice = false;
      adjusted.edit_count = 0;
    }
  }
  clear_hidden(shared.slice.tiles);
#pragma unroll 1
  for (int segment = threadIdx.x; segment < shared.slice.partition.segments_per_cta; segment += kThreads) {
    shared.segment_keys[segment] = raw_segment_key(adjusted.raw_tile_keys(), segment);
  }
  __syncthreads();
}

// Adds this CTA's share to `rank`.
template <class T>
__device__ __forceinline__ void count_up_to(SortKey sort_key) {
  uint32_t count = 0;
  scan_slice<T>(
      {all_candidates().first, sort_key}, [&](SortKey /*member*/) { ++count; },
      [&](const Tile<T>& tile) { count += __popc(tile.members()); });
  count = Sum::of_warp(count);
  if (lane_index() == 0 && count != 0) atomicAdd(&adjusted_storage().rank, count);
}

// For a window with more members than the list holds, as a run of equal logits gives: a pass for each of the best.
template <class T>
__device__ __forceinline__ void sort_best_one_by_one(Window window, int wanted) {
  Storage& shared = storage();
  const Cluster cluster = Cluster::current();
  auto* own_best = reinterpret_cast<unsigned long long*>(shared.shortlist);
  if (threadIdx.x < kShortlistCapacity) own_best[threadIdx.x] = UINT64_MAX;
  __syncthreads();
  SortKey from = 0;
#pragma unroll 1
  for (int place = 0; place < wanted; ++place) {
    SortKey best = UINT64_MAX;
    const auto offer = [&](SortKey sort_key) { best = sort_key >= from ? min_of(best, sort_key) : best; };
    scan_slice<T, 1>(window, offer, [&](const Tile<T>& tile) { tile.for_each_sort_key(tile.members(), offer); });
    best = warp_min(best);
    if (lane_index() == 0) atomicMin(&own_best[place], best);
    cluster.sync_shared();
    best = warp_min<SortKey>(lane_index() < cluster.size ? *cluster.shared_of(lane_index(), &own_best[place])
                                                         : UINT64_MAX);
    if (threadIdx.x == 0) shared.sorted[place] = best;
    from = best + 1;
  }
}

// Puts up to `wanted` of the best members in `sorted` and returns how many. The window starts with the row's best.
// The cluster passes a barrier on the way.
template <class T>
__device__ __forceinline__ int sort_best(Window window, int wanted, bool raw) {
  static_assert(kMaxLogprobs <= kShortlistCapacity);
  Storage& shared = storage();
  const Cluster cluster = Cluster::current();
  if (wanted == 0) {
    cluster.sync_shared();
    return 0;
  }
  if (wanted <= segment_count()) {
    // Another CTA may still be switching to the raw logits, but its tile keys have not changed since the first pass.
    const uint32_t per_cta = shared.slice.partition.segments_per_cta;
    const Maxima segments(segment_count(), [&](uint32_t segment) {
      const Key* keys =
          cluster.shared_of(segment / per_cta, raw ? adjusted_storage().raw_tile_keys() : shared.segment_keys);
      return raw ? raw_segment_key(keys, segment % per_cta) : keys[segment % per_cta];
    });
    window = window.up_to(segment_bound(segments, wanted, 2 * wanted));
  }
  const int listed = gather_row<T>(window).listed;
  if (listed == 0) {
    sort_best_one_by_one<T>(window, wanted);
  } else {
    rank_entries<kThreads, SmallestFirst>(shared.list, listed, [&](int32_t rank, SortKey sort_key) {
      if (rank < wanted) shared.sorted[rank] = sort_key;
    });
  }
  __syncthreads();
  return listed == 0 ? wanted : min(listed, wanted);
}

__device__ __forceinline__ float logprob_of(float value, float log_total) {
  const float best = storage().stats.best;
  if (value == best) return 0.0F - log_total;
  if (best == kInfinity) return -kInfinity;
  return (0.5F * value - 0.5F * best) / storage().filters.temperature * 2.0F - log_total;  // Halves cannot overflow.
}

// Call it after a barrier, with the token in AdjustedStorage. Other CTAs may read this one's memory until the next
// barrier of the cluster.
template <class T>
__device__ __forceinline__ void write_logprobs(const SampleProblem& problem) {
  Storage& shared = storage();
  AdjustedStorage& adjusted = adjusted_storage();
  const LogprobsView& out = problem.logprobs;
  SortKey chosen = adjusted.token;
  if (!out.filtered) {
    const auto* logits = reinterpret_cast<const typename RowTraits<T>::Element*>(shared.slice.aligned_row);
    const uint32_t position = token_at(chosen, problem.vocabulary) + shared.slice.first_position;
    const auto logit = static_cast<float>(logits[position]);
    switch_to_raw_logits(problem.vocabulary);
    chosen = make_sort_key(key_of(logit), position);
  }
  const auto described = [&] { return out.filtered ? kept_window() : all_candidates(); };
  // Sums of tiles from the first pass would save this one, but their bits depend on the row's alignment.
  const Mass total = sum_row_mass<T>(described(), softmax());
  if (threadIdx.x == 0) adjusted.mass = total;
  count_up_to<T>(chosen);
  const int found = sort_best<T>(described(), out.top, !out.filtered);

  const Cluster cluster = Cluster::current();
  if (cluster.rank != 0 || warp_index() * kWarpSize >= max(out.top, 1)) return;
  const bool reads = lane_index() < cluster.size;
  const AdjustedStorage& other = *cluster.shared_of(reads ? lane_index() : 0, &adjusted);
  const uint32_t rank = Sum::of_warp(reads ? other.rank : 0);
  const float log_total = logf(static_cast<float>(adjusted.mass) / kUnitMass);
  const int place = threadIdx.x;
  if (place == 0) {
    out.chosen[shared.row] = logprob_of(value_at(chosen), log_total);
    out.rank[shared.row] = static_cast<int32_t>(rank);
  }
  if (place < found) {
    const SortKey sort_key = shared.sorted[place];
    out.write_top(shared.row, place, logprob_of(value_at(sort_key), log_total), token_at(sort_key, problem.vocabulary));
  } else if (place < out.top) {
    out.write_top(shared.row, place, -kInfinity, kNoToken);
  }
}

}  // namespace sparsemla::gpu::sampling
