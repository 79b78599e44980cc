// For a large top_k, one pass copies a few more than k logits to shared memory, and later passes read only those. The
// bound of that pass is an estimate, which the number of logits above it confirms.
#pragma once

#include <cstdint>

#include "backends/cuda/sampling/passes.cuh"
#include "backends/cuda/sampling/storage.cuh"
#include "backends/cuda/sampling/tiles.cuh"

namespace sparsemla::gpu::sampling {

// In standard deviations. The slowest row sets a batch's time, so an estimate must seldom fall short.
inline constexpr float kEstimateMargin = 4.0F;

__device__ __forceinline__ bool worth_copying_candidates() {
  const RowSlice& slice = storage().slice;
  const int32_t k = storage().filters.top_k;
  if (k <= kMaxDirectTopK || storage().stats.best == storage().stats.worst) return false;
  const int32_t room = slice.partition.spare_bytes / static_cast<int>(sizeof(SortKey)) * Cluster::current().size;
  return k <= slice.last_tile_of_row * (kTileSize / kLogitsPerCandidate) && k + k / 2 <= room;
}

// Of `count` subsets of a shuffled row, each with `mean` of the k best logits on average, hardly more than this many
// have any. The number varies less if the subsets cover the row.
__device__ __forceinline__ int most_subsets_with_any(int count, float mean, bool cover_row) {
  const float empty = __expf(-mean);
  const float variance = static_cast<float>(count) * empty * (1.0F - empty - (cover_row ? mean * empty : 0.0F));
  const float deviation = __fsqrt_rn(fmaxf(variance, 0.0F));
  return static_cast<int>(static_cast<float>(count) * (1.0F - empty) + kEstimateMargin * deviation) + 1;
}

// The maxima of kMaxSegments runs of kLaneValues logits, evenly spaced between the row's first tile and its last.
template <class T>
__device__ __forceinline__ Maxima sample_maxima() {
  const RowSlice& slice = storage().slice;
  return Maxima(kMaxSegments, [&](uint32_t sample) {
    const int64_t run = kWarpSize + int64_t{sample} * (slice.last_tile_of_row - 1) / (kMaxSegments / kWarpSize);
    PackedTile<T> packed;
#pragma unroll
    for (int v = 0; v < PackedTile<T>::kVectors; ++v)
      packed.vectors[v] = slice.aligned_row[run * PackedTile<T>::kVectors + v];
    float best = -kInfinity;
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) best = fmaxf(best, packed.value(i));
    return key_of(best);
  });
}

// A sort key that the k-th best logit most likely does not come after. The segments' maxima give it, unless nearly all
// of them are among the k best.
template <class T>
__device__ __forceinline__ SortKey estimate_bound(const Maxima& segments) {
  Storage& shared = storage();
  const int32_t k = shared.filters.top_k;
  const int count = segment_count();
  int rank = min(most_subsets_with_any(count, __fdividef(static_cast<float>(k), static_cast<float>(count)), true), k);
  if (rank < count - count / 32) return segment_bound(segments, rank, rank + min(rank, count - rank) / 16);

  const auto runs = static_cast<float>(shared.slice.last_tile_of_row * kWarpSize);
  rank = most_subsets_with_any(kMaxSegments, __fdividef(static_cast<float>(k), runs), false);
  const Key key = sample_maxima<T>().bisect(rank, rank + rank / 32, {key_of(shared.stats.worst), kMaxSegments - 1}).key;
  // The CTAs must agree even if another stream has changed the row.
  const Key agreed = shared.reducer.reduce<Minimum>(Cluster::current(), {key, 0, 0, 0}).x;
  Cluster::current().sync_shared();
  return make_sort_key(agreed, kLastPosition);
}

// For one thread. Rows that are not shuffled have many more than k candidates, so the tile cache makes ample room.
template <class T>
__device__ __forceinline__ void make_room_for_candidates() {
  constexpr int kTileBytes = kTileSize * sizeof(T);
  Storage& shared = storage();
  Partition& partition = shared.slice.partition;
  const int32_t left = max(partition.spare_bytes - shared.filters.top_k * kCandidateBytesPerK, 0);
  partition.cached_tiles = min(partition.cached_tiles, left / kTileBytes);
  shared.candidates.capacity = (partition.spare_bytes - partition.cached_tiles * kTileBytes) / sizeof(SortKey);
}

// Copies the window's members up to `estimate`, and returns a sort key that its k best do not come after. A CTA whose
// candidates do not fit goes on reading its slice of the row.
template <class T>
__device__ __forceinline__ SortKey copy_candidates(Window window, SortKey estimate) {
  Storage& shared = storage();
  Candidates& candidates = shared.candidates;
  if (threadIdx.x == 0) make_room_for_candidates<T>();
  __syncthreads();
  const bool leaves_some_out = estimate < window.last;
  window = window.up_to(estimate);
  SortKey* list = candidate_list<T>();
  const uint32_t capacity = candidates.capacity;
  scan_row<T, 3 - kFewerInFlight<T>>(window, [&](const Tile<T>& tile) {
    const uint32_t members = tile.members();
    if (members == 0) return;
    uint32_t index = atomicAdd(&candidates.count, __popc(members));
    if (index + __popc(members) > capacity) return;
    tile.for_each_sort_key(members, [&](SortKey sort_key) { list[index++] = sort_key; });
  });
  const Cluster cluster = Cluster::current();
  cluster.sync_shared();
  const uint32_t total =
      Sum::of_warp(lane_index() < cluster.size ? *cluster.shared_of(lane_index(), &candidates.count) : 0);
  if (total < static_cast<uint32_t>(shared.filters.top_k) && leaves_some_out) return UINT64_MAX;
  if (threadIdx.x == 0) {
    candidates.replace_slice = candidates.count <= capacity;
    candidates.fit_in_list = total <= kListCapacity;
  }
  __syncthreads();
  return window.last;
}

}  // namespace sparsemla::gpu::sampling
