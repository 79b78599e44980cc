// The first pass over a row, the only one that always reads all of it, and what follows from it alone.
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

}  // namespace sparsemla::gpu::sampling
