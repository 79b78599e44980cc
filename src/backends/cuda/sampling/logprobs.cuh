// A token's logprob and rank, and a row's best tokens. All threads of the cluster take part.
#pragma once

#include <cfloat>
#include <cstdint>

#include "backends/cuda/sampling/adjusted_storage.cuh"
#include "backends/cuda/sampling/best_tiles.cuh"
#include "backends/cuda/sampling/choose.cuh"
#include "backends/cuda/sampling/raw_sums.cuh"
#include "core/limits.h"

namespace sparsemla::gpu::sampling {

// The best raw key of a segment of the CTA whose tile keys these are.
__device__ __forceinline__ Key raw_segment_key(const Key* tile_keys, uint32_t segment) {
  static_assert(kMaxAdjustedVocabulary + kTileSize <= 2 * kMaxSegments * kTileSize);
  const int shift = storage().slice.partition.segment_shift;
  return min(tile_keys[segment << shift], tile_keys[((segment + 1) << shift) - 1]);
}

// Another CTA may still be switching to the raw logits, but its tile keys have not changed since the first pass.
__device__ __forceinline__ Maxima described_maxima(bool raw, bool wanted) {
  const uint32_t per_cta = storage().slice.partition.segments_per_cta;
  const Key* own = raw ? adjusted_storage().raw_tile_keys() : storage().segment_keys;
  return Maxima(wanted ? segment_count() : 0, [&](uint32_t segment) {
    const Key* keys = Cluster::current().shared_of(segment / per_cta, own);
    return raw ? raw_segment_key(keys, segment % per_cta) : keys[segment % per_cta];
  });
}

// Makes the passes see the raw logits, at temperature 1. Call it after a barrier; one must follow.
__device__ __forceinline__ void switch_to_raw_logits(int32_t vocabulary) {
  Storage& shared = storage();
  AdjustedStorage& adjusted = adjusted_storage();
  if (warp_index() == kWarps - 1) {
    const RowStats stats = reduce_stats(Cluster::current(), &adjusted.raw_stats);
    if (lane_index() == 0) {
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
}

// How many of some neighbouring values come no later than a sort key.
template <int kCount>
__device__ __forceinline__ uint32_t count_up_to(const float (&values)[kCount], uint32_t position, SortKey last) {
  const float floor = floor_from(last, position);
  uint32_t count = 0;
#pragma unroll
  for (const float value : values) count += value >= floor ? 1 : 0;
  if (const uint32_t own = position_at(last) - position; own < kCount) {
#pragma unroll
    for (uint32_t i = 1; i < kCount; ++i) count -= i > own && values[i] == floor ? 1 : 0;
  }
  return count;
}

// One pass over the best logits. It lists those up to `last_listed`, and adds this CTA's share to the rank of `chosen`.
// It moves those up to `last_exact` from the sum of terms to that of mass.
template <class T>
__device__ __forceinline__ void read_best(SortKey last_listed, SortKey last_exact, SortKey chosen) {
  AdjustedStorage& adjusted = adjusted_storage();
  uint32_t rank = 0;
  Mass mass = 0;
  Mass terms = 0;
  const auto count = [&](const auto& values, uint32_t position) { rank += count_up_to(values, position, chosen); };
  const SortKey last_member = max_of(last_listed, last_exact);
  scan_best_tiles<T>(max_of(last_member, chosen), last_member, count, [&](SortKey sort_key) {
    if (sort_key <= last_listed) append_to_list(sort_key);
    if (sort_key > last_exact) return;
    mass += softmax().mass(value_at(sort_key));
    terms += Pivot().term(value_at(sort_key)).mass();
  });
  scan_edits<T>({0, max_of(last_listed, chosen)}, [&](SortKey edit) {
    if (edit <= last_listed) append_to_list(edit);
    rank += edit <= chosen ? 1 : 0;
  });
  rank = Sum::of_warp(rank);
  if (lane_index() == 0 && rank != 0) atomicAdd(&adjusted.rank, rank);
  if (!__any_sync(kAllLanes, (mass | terms) != 0)) return;
  add_to_fields(adjusted.mass, mass);
  add_to_fields(adjusted.terms, -terms);
}

// For a window with more members than the list holds, as a run of equal logits gives: a pass for each of the best.
template <class T>
__device__ __noinline__ void sort_best_one_by_one(Window window, int wanted) {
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

// After read_best: puts up to `wanted` of the listed window's best members in `sorted`, and returns how many.
template <class T>
__device__ __forceinline__ int sort_best(Window window, int wanted) {
  static_assert(kMaxLogprobs <= kShortlistCapacity);
  Storage& shared = storage();
  const uint32_t listed = join_lists();
  if (listed > kListCapacity) {
    sort_best_one_by_one<T>(window, wanted);
  } else {
    rank_entries<kThreads, SmallestFirst>(shared.list, listed, [&](int32_t rank, SortKey sort_key) {
      if (rank < wanted) shared.sorted[rank] = sort_key;
    });
  }
  __syncthreads();
  return min(static_cast<int>(listed), wanted);
}

__device__ __forceinline__ float logprob_of(float value, float log_total) {
  const float best = storage().stats.best;
  if (value == best) return 0.0F - log_total;
  if (best == kInfinity) return -kInfinity;
  return (0.5F * value - 0.5F * best) / storage().filters.temperature * 2.0F - log_total;  // Halves cannot overflow.
}

// The best logit counts as exactly 1, also where it is among the terms.
__device__ __forceinline__ float total_weight(Mass mass, Mass terms) {
  const Pivot pivot;
  const float best = storage().stats.best;
  if (mass == 0) return 1.0F + pivot.relative_to(best, terms - pivot.term(best).mass());
  return static_cast<float>(mass) / kUnitMass + pivot.relative_to(best, terms);
}

// For whole warps of one CTA, with the cluster's best tokens in `sorted`.
__device__ __forceinline__ void write_described(const SampleProblem& problem, float chosen, int found) {
  const Storage& shared = storage();
  const LogprobsView& out = problem.logprobs;
  const Cluster cluster = Cluster::current();
  const bool reads = lane_index() < cluster.size;
  const AdjustedStorage& other = *cluster.shared_of(reads ? lane_index() : 0, &adjusted_storage());
  const uint32_t rank = Sum::of_warp(reads ? other.rank : 0);
  const Mass mass = from_fields(reduce_warp<Sum>(reads ? other.mass : uint4{}));
  const Mass terms = from_fields(reduce_warp<Sum>(reads ? other.terms : uint4{}));
  const float log_total = logf(total_weight(mass, terms));
  const int place = threadIdx.x;
  if (place == 0) {
    out.chosen[shared.row] = logprob_of(chosen, log_total);
    out.rank[shared.row] = static_cast<int32_t>(rank);
  }
  if (place < found) {
    const SortKey sort_key = shared.sorted[place];
    out.write_top(shared.row, place, logprob_of(value_at(sort_key), log_total), token_at(sort_key, problem.vocabulary));
  } else if (place < out.top) {
    out.write_top(shared.row, place, -kInfinity, kNoToken);
  }
}

template <class T>
__device__ __noinline__ void sum_kept_mass() {
  const Mass total = sum_row_mass<T>(kept_window(), softmax());
  if (threadIdx.x == 0 && Cluster::current().rank == 0) adjusted_storage().mass = to_fields(total);
}

// Call it after a barrier, with the token in AdjustedStorage. Other CTAs may read this one's memory until the next
// barrier of the cluster.
template <class T>
__device__ __forceinline__ void write_logprobs(const SampleProblem& problem) {
  Storage& shared = storage();
  const bool raw = !problem.logprobs.filtered;
  const int wanted = problem.logprobs.top;
  const uint32_t position = token_at(adjusted_storage().token, problem.vocabulary) + shared.slice.first_position;
  const auto* logits = reinterpret_cast<const typename RowTraits<T>::Element*>(shared.slice.aligned_row);
  if (!raw) sum_kept_mass<T>();
  const float chosen = raw ? static_cast<float>(logits[position]) : value_at(adjusted_storage().token);
  const bool bounded = wanted > 0 && wanted <= segment_count();
  const Maxima segments = described_maxima(raw, bounded);
  if (raw) switch_to_raw_logits(problem.vocabulary);
  if (threadIdx.x == 0) shared.gathered = shared.pulled = shared.tiles_listed = 0;
  __syncthreads();

  const SortKey none = make_sort_key(key_of(kInfinity) - 1, kLastPosition);
  const SortKey bound = bounded ? segment_bound(segments, wanted, 2 * wanted + 8) : wanted > 0 ? UINT64_MAX : none;
  const Window described = raw ? all_candidates() : kept_window();
  const SortKey last_listed = min_of(described.last, bound);
  const SortKey last_exact = raw ? min_of(described.last, make_sort_key(key_of(Pivot().value()), kLastPosition)) : none;
  read_best<T>(last_listed, last_exact, make_sort_key(key_of(chosen), position));
  const int found = sort_best<T>(all_candidates().up_to(last_listed), wanted);
  if (Cluster::current().rank == 0 && warp_index() * kWarpSize < max(wanted, 1))
    write_described(problem, chosen, found);
}

}  // namespace sparsemla::gpu::sampling
