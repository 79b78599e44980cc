// The short ways to a token, for a small top_k and for a row with a head. Either may give up, and leave the row to the
// general search. All threads of the cluster take part.
#pragma once

#include <cstdint>

#include "backends/cuda/sampling/best_tiles.cuh"
#include "backends/cuda/sampling/choose.cuh"
#include "backends/cuda/sampling/head_search.cuh"

namespace sparsemla::gpu::sampling {

// The first pass. `may_keep_head` says whether the plan has room for one; if so, a barrier must have followed the
// filters.
template <class T>
__device__ __forceinline__ void read_slice(bool may_keep_head) {
  if (!may_keep_head || !wants_head() || !first_pass_with_head<T>()) first_pass<T>();
}

__device__ __forceinline__ bool has_small_top_k() {
  const Filters& filters = storage().filters;
  return filters.top_k != 0 && filters.top_k <= min(kMaxDirectTopK, segment_count()) && !filters.sums_whole_row();
}

// The maxima of the k best segments are k logits, so the k best are among those that do not come after them.
template <class T>
__device__ __forceinline__ SortKey choose_from_best_segments(const Maxima& segments) {
  const int32_t k = storage().filters.top_k;
  const RowStats& stats = storage().stats;
  if (stats.best == stats.worst) return kNotFound;
  const SortKey bound = segment_bound(segments, k, max(k + k / 8, min(k + 32, 96)));
  const bool may_be_many = value_at(bound) == stats.worst_tile_best && stats.worst_tile_best != -kInfinity;
  if (may_be_many) return kNotFound;
  const SortKey last = min_of(top_k_candidates().last, bound);
  scan_best_tiles<T>(
      last, last, [](const auto& /*values*/, uint32_t /*position*/) {}, append_to_list);
  scan_edits<T>({0, last}, append_to_list);
  const uint32_t listed = join_lists();
  arrive_after_reading();
  const SortKey token = listed - 1 < kShortlistCapacity ? choose_from_few<T>(listed) : kNotFound;
  await_readers();
  return token;
}

// After the first pass. Only the first warp gets the token, which is kNotFound in all threads for an invalid row. No
// CTA then reads another's memory.
template <class T>
__device__ __forceinline__ SortKey find_token(int32_t vocabulary) {
  Storage& shared = storage();
  const Cluster cluster = Cluster::current();
  cluster.sync_shared();
  const bool small_top_k = has_small_top_k();
  const Maxima segments = segment_maxima(cluster, small_top_k);
  share_stats(cluster);
  if (shared.stats.best == -kInfinity || shared.filters.has_nan) {
    cluster.sync_shared();
    return kNotFound;
  }
  const SortKey token = small_top_k ? choose_from_best_segments<T>(segments) : choose_from_head<T>(vocabulary);
  if (token != kNotFound) return token;
  return choose<T>();
}

}  // namespace sparsemla::gpu::sampling
