// A pass over the few tiles that hold a row's best logits. scan_row gives each warp its own tiles, so the warp with the
// most sets its time. This pass lists the tiles first, and all threads share them.
#pragma once

#include <cstdint>

#include "backends/cuda/sampling/tiles.cuh"

namespace sparsemla::gpu::sampling {

// The least value that can come no later than `sort_key` from `position` on.
__device__ __forceinline__ float floor_from(SortKey sort_key, uint32_t position) {
  return value_of(key_at(sort_key) - (position > position_at(sort_key) ? 1 : 0));
}

// Lists a tile if it may have a logit up to `last_read`.
template <class T>
__device__ __forceinline__ void list_tile(int local, SortKey last_read, SortKey last_member) {
  constexpr int kLineVectors = 128 / sizeof(uint4);
  Storage& shared = storage();
  const uint32_t start = (shared.slice.first_tile + local) * kTileSize;
  if (make_sort_key(shared.segment_keys[local >> shared.slice.partition.segment_shift], start) > last_read) return;
  const uint4* tile = local < shared.slice.partition.cached_tiles ? cached_tile<T>(local) : original_tile<T>(local);
  shared.listed_tiles[atomicAdd(&shared.tiles_listed, 1) % kThreads] = {tile, local, floor_from(last_member, start)};
  if (!__isGlobal(tile)) return;
#pragma unroll
  for (int vector = 0; vector < PackedTile<T>::kTileVectors; vector += kLineVectors) ptx::prefetch_l2(tile + vector);
}

// The 16 bytes of a listed tile that one thread reads.
template <class T>
struct TileVector {
  static constexpr int kValues = PackedTile<T>::kVectorValues;

  ListedTile tile;

  __device__ static int index() { return static_cast<int>(threadIdx.x) % PackedTile<T>::kTileVectors; }
  __device__ uint32_t offset() const { return tile.local * kTileSize + index() * kValues; }
  __device__ uint32_t position() const { return storage().slice.first_tile * kTileSize + offset(); }

  __device__ uint32_t hidden() const {
    return kIsAdjusted<T> ? adjusted_storage().hidden()[offset() / 32] >> offset() % 32 : 0;
  }

  __device__ SortKey sort_key(int i) const {
    const auto* values = reinterpret_cast<const typename RowTraits<T>::Element*>(tile.address + index());
    return make_sort_key(key_of(static_cast<float>(values[i])), position() + i);
  }
};

// Calls visit_values(values, first position) for all logits in the CTA's tiles that may have one up to `last_read`, and
// visit_member(sort key) for those up to `last_member`, which comes no later. Edits are left to the caller.
// `tiles_listed` must start at 0.
template <class T, class VisitValues, class VisitMember>
__device__ __forceinline__ void scan_best_tiles(SortKey last_read, SortKey last_member, VisitValues visit_values,
                                                VisitMember visit_member) {
  constexpr int kInFlight = 4;
  constexpr int kValues = TileVector<T>::kValues;
  constexpr int kTilesAtOnce = kThreads / PackedTile<T>::kTileVectors;
  Storage& shared = storage();
  const auto vector_of = [&](uint32_t entry) { return TileVector<T>{shared.listed_tiles[entry % kThreads]}; };
  uint32_t end = 0;
#pragma unroll 1
  for (int first = 0; first < shared.slice.tiles; first += kThreads) {
    if (first > 0) __syncthreads();
    if (const int local = first + threadIdx.x; local < shared.slice.tiles) list_tile<T>(local, last_read, last_member);
    __syncthreads();
    uint32_t entry = end + threadIdx.x / PackedTile<T>::kTileVectors;
    end = shared.tiles_listed;
#pragma unroll 1
    for (; entry < end; entry += kInFlight * kTilesAtOnce) {
      PackedTile<T> packed[kInFlight];  // Each holds only its first vector.
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) {
        packed[step].vectors[0] =
            vector_of(min(entry + step * kTilesAtOnce, end - 1)).tile.address[TileVector<T>::index()];
      }
      uint32_t members = 0;
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) {
        if (entry + step * kTilesAtOnce >= end) break;
        const TileVector<T> vector = vector_of(entry + step * kTilesAtOnce);
        const uint32_t hidden = vector.hidden();
        float values[kValues];
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          values[i] = visible_value(packed[step], hidden, i);
          members |= values[i] >= vector.tile.floor ? 1U << (step * kValues + i) : 0;
        }
        visit_values(values, vector.position());
      }
#pragma unroll 1
      for (; members != 0; members &= members - 1) {
        const int bit = __ffs(static_cast<int>(members)) - 1;
        const SortKey sort_key = vector_of(entry + bit / kValues * kTilesAtOnce).sort_key(bit % kValues);
        if (sort_key <= last_member) visit_member(sort_key);
      }
    }
  }
}

}  // namespace sparsemla::gpu::sampling
