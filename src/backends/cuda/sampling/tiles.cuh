// Reads a CTA's slice of a row, tile by tile, from global memory or from its copy in shared memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/sampling/adjusted_storage.cuh"
#include "backends/cuda/sampling/storage.cuh"

namespace sparsemla::gpu::sampling {

inline constexpr int kLaneValues = kTileSize / kWarpSize;

// One lane's share of a tile, as it lies in memory.
template <class T>
struct PackedTile {
  using Element = typename RowTraits<T>::Element;

  static constexpr int kVectorValues = sizeof(uint4) / sizeof(T);
  static constexpr int kVectors = kLaneValues / kVectorValues;
  static constexpr int kTileVectors = kVectors * kWarpSize;

  uint4 vectors[kVectors];

  // A lane's value `i` lies at lane_offset() + offset(i) in its tile.
  __device__ static int lane_offset() { return lane_index() * kVectorValues; }
  __device__ static int offset(int i) { return i + (i & -kVectorValues) * (kWarpSize - 1); }

  __device__ void load(const uint4* tile) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) vectors[v] = tile[v * kWarpSize + lane_index()];
  }

  __device__ void load_global(const uint4* lane_start) {
    __builtin_assume(__isGlobal(lane_start));
#pragma unroll
    for (int v = 0; v < kVectors; ++v) vectors[v] = lane_start[v * kWarpSize];
  }

  __device__ void store(uint4* tile) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) tile[v * kWarpSize + lane_index()] = vectors[v];
  }

  __device__ float value(int i) const {
    const uint4 vector = vectors[i / kVectorValues];
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    const uint32_t word = words[i % kVectorValues * sizeof(T) / sizeof(uint32_t)];
    if constexpr (std::is_same_v<Element, float>) {
      return __uint_as_float(word);
    } else if constexpr (std::is_same_v<Element, __half>) {
      return __half2float(__ushort_as_half(static_cast<uint16_t>(i % 2 == 0 ? word : word >> 16)));
    } else {
      return __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xFFFF0000);
    }
  }
};

// The adjusted kernel has no registers for as many tiles of f32 in flight as the plain one.
template <class T>
inline constexpr int kFewerInFlight = kIsAdjusted<T>&& PackedTile<T>::kVectors > 1 ? 1 : 0;

// Bit i is set if this lane's value i of a tile is hidden. `local` counts from the CTA's first tile.
template <class T>
__device__ __forceinline__ uint32_t hidden_values(int local) {
  if constexpr (kIsAdjusted<T>) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(adjusted_storage().hidden() + local * kTileWords);
    if constexpr (PackedTile<T>::kVectors == 1) {
      return bytes[lane_index()];
    } else {
      const uint32_t halves = bytes[lane_index() / 2] | bytes[kWarpSize / 2 + lane_index() / 2] << 8;
      const uint32_t nibbles = halves >> (lane_index() % 2 * 4);
      return (nibbles & 0x0F) | (nibbles >> 4 & 0xF0);
    }
  } else {
    return 0;
  }
}

template <class T>
__device__ __forceinline__ float visible_value(const PackedTile<T>& tile, uint32_t hidden, int i) {
  return (hidden >> i & 1) != 0 ? -kInfinity : tile.value(i);
}

// The number of elements between the last 16-byte boundary and the row.
template <class T>
__device__ __forceinline__ uint32_t first_position(const T* row) {
  return reinterpret_cast<uintptr_t>(row) % sizeof(uint4) / sizeof(T);
}

template <class T>
__device__ __forceinline__ RowSlice slice_of_row(const T* row, int32_t vocabulary, const Partition& partition,
                                                 const Cluster& cluster) {
  const int32_t tiles_per_cta = partition.segments_per_cta << partition.segment_shift;
  const auto end = static_cast<int32_t>(first_position(row) + vocabulary);
  const int32_t last_tile = max(end - 1, 0) / kTileSize;
  return {.aligned_row = reinterpret_cast<const uint4*>(row - first_position(row)),
          .first_position = first_position(row),
          .partition = partition,
          .first_tile = cluster.rank * tiles_per_cta,
          .tiles = clamp_to(last_tile + 1 - cluster.rank * tiles_per_cta, 0, tiles_per_cta),
          .last_tile_of_row = last_tile,
          .partial_tiles = {first_position(row) != 0 ? 0 : -1, end != (last_tile + 1) * kTileSize ? last_tile : -1}};
}

// The warps that own the tiles that reach outside the row copy them element by element.
template <class T>
__device__ __forceinline__ void copy_partial_tiles(const T* row, int32_t vocabulary) {
  const RowSlice& slice = storage().slice;
#pragma unroll 1
  for (int edge = 0; edge < 2; ++edge) {
    const int tile = slice.partial_tiles[edge];
    const int local = tile - slice.first_tile;
    if (local < 0 || local >= slice.tiles || local % kWarps != warp_index()) continue;
    T values[kLaneValues];
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      const uint32_t column =
          static_cast<uint32_t>(tile) * kTileSize + i * kWarpSize + lane_index() - first_position(row);
      values[i] = column < static_cast<uint32_t>(vocabulary) ? row[column] : static_cast<T>(-kInfinity);
    }
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      reinterpret_cast<T*>(storage().partial_tiles[edge])[i * kWarpSize + lane_index()] = values[i];
    }
  }
  __syncwarp();
}

// `local` counts from the CTA's first tile.
template <class T>
__device__ __forceinline__ uint4* cached_tile(int local) {
  uint4* cache = tile_cache();
  if constexpr (kIsAdjusted<T>) cache += adjusted_storage().cache_offset;
  return cache + local * PackedTile<T>::kTileVectors;
}

template <class T>
__device__ __forceinline__ SortKey* candidate_list() {
  return reinterpret_cast<SortKey*>(cached_tile<T>(storage().slice.partition.cached_tiles));
}

template <class T>
__device__ __forceinline__ const uint4* original_tile(int local) {
  const Storage& shared = storage();
  const int tile = shared.slice.first_tile + local;
  const uint4* address = shared.slice.aligned_row + int64_t{tile} * PackedTile<T>::kTileVectors;
  if (tile == shared.slice.partial_tiles[0]) address = shared.partial_tiles[0];
  if (tile == shared.slice.partial_tiles[1]) address = shared.partial_tiles[1];
  return address;
}

// Each lane passes the address of one tile. The whole warp calls visit(PackedTile, lane) for the lanes in `pending`,
// highest first, of which there is at least one. A tile's registers are reloaded as soon as it is done, so that
// kInFlight loads stay in flight.
template <class T, int kInFlight, class Visit>
__device__ __forceinline__ void visit_tiles(uint32_t pending, const uint4* lane_tile, Visit visit) {
  const int last_lane = __ffs(static_cast<int>(pending)) - 1;
  int lanes[kInFlight];  // Once none is left they repeat the last: a spare load costs less than a branch.
  PackedTile<T> packed[kInFlight];
  const auto fetch = [&](int stage) {
    lanes[stage] = max(31 - __clz(pending), last_lane);
    pending &= ~(1U << lanes[stage]);
    packed[stage].load(pointer_of_lane(lane_tile, lanes[stage]));
  };
#pragma unroll
  for (int stage = 0; stage < kInFlight; ++stage) fetch(stage);
#pragma unroll 1
  for (;;) {
#pragma unroll
    for (int stage = 0; stage < kInFlight; ++stage) {
      visit(packed[stage], lanes[stage]);
      if (lanes[stage] == last_lane) return;
      fetch(stage);
    }
  }
}

// One lane's share of a tile, seen through a window.
template <class T>
struct Tile {
  float values[kLaneValues];
  uint32_t start;  // The tile's first position.
  float floor;     // The members are the values from here
  float ceiling;   // to here.

  // Bit i stands for value i.
  __device__ uint32_t members() const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) bits |= values[i] >= floor && values[i] <= ceiling ? 1U << i : 0;
    return bits;
  }

  template <class Visit>
  __device__ void for_each_sort_key(uint32_t bits, Visit visit) const {
#pragma unroll 1
    for (; bits != 0; bits &= bits - 1) {
      const int index = __ffs(static_cast<int>(bits)) - 1;
      float value = values[0];
#pragma unroll
      for (int i = 1; i < kLaneValues; ++i) value = index == i ? values[i] : value;
      visit(make_sort_key(key_of(value), start + PackedTile<T>::lane_offset() + PackedTile<T>::offset(index)));
    }
  }

  __device__ void hide_floor_after(uint32_t position) {
    const int last_offset = static_cast<int>(position - start) - PackedTile<T>::lane_offset();
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      if (values[i] == floor && PackedTile<T>::offset(i) > last_offset) values[i] = -kInfinity;
    }
  }
};

__device__ __forceinline__ bool may_hold_members(int local, uint32_t start, Window window) {
  const Storage& shared = storage();
  if (local >= shared.slice.tiles) return false;
  const bool outside = start + kTileSize <= position_at(window.first) || start > position_at(window.last);
  const SortKey best = make_sort_key(shared.segment_keys[local >> shared.slice.partition.segment_shift], start);
  return best <= window.last && !(window.is_one_value() && outside);
}

// With few tiles to read there is no stream of loads to hide the latency, so all are asked for at once.
template <class T>
__device__ __forceinline__ void prefetch_if_few(uint32_t pending, const uint4* lane_tile) {
  constexpr int kFew = 12;
  constexpr int kLineVectors = 128 / sizeof(uint4);
  if (__popc(pending) > kFew || (pending >> lane_index() & 1) == 0 || !__isGlobal(lane_tile)) return;
#pragma unroll
  for (int vector = 0; vector < PackedTile<T>::kTileVectors; vector += kLineVectors)
    ptx::prefetch_l2(lane_tile + vector);
}

// Calls visit(Tile) with whole warps, for each tile of the CTA that may hold members of the window. A window may end
// anywhere, but never begins between two equal values of one tile.
// The scan goes backwards, since the first pass went forwards and left the end of the row in the L2 cache.
template <class T, int kInFlight, class Visit>
__device__ __forceinline__ void scan_row(Window window, Visit visit) {
  const uint32_t last_position = position_at(window.last);
#pragma unroll 1
  for (int round = (storage().slice.tiles - 1) / kThreads; round >= 0; --round) {
    const int local = round * kThreads + lane_index() * kWarps + warp_index();
    const uint32_t start = (storage().slice.first_tile + local) * kTileSize;
    const float floor = value_of(key_at(window.last) - (start > last_position ? 1 : 0));
    const float ceiling = value_of(key_at(window.first) + (start + kTileSize <= position_at(window.first) ? 1 : 0));
    const uint32_t pending = __ballot_sync(kAllLanes, may_hold_members(local, start, window));
    const uint32_t ending = __ballot_sync(kAllLanes, last_position - start < kTileSize - 1);
    if (pending == 0) continue;
    const bool cached = local < storage().slice.partition.cached_tiles;
    const uint4* lane_tile = cached ? cached_tile<T>(local) : original_tile<T>(local);
    if (!cached) prefetch_if_few<T>(pending, lane_tile);
    visit_tiles<T, kInFlight>(pending, lane_tile, [&](const PackedTile<T>& packed, int lane) {
      Tile<T> tile = {.values = {},
                      .start = start + (lane - lane_index()) * kWarps * kTileSize,
                      .floor = __shfl_sync(kAllLanes, floor, lane),
                      .ceiling = __shfl_sync(kAllLanes, ceiling, lane)};
      const uint32_t hidden = hidden_values<T>(static_cast<int>(tile.start / kTileSize) - storage().slice.first_tile);
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) tile.values[i] = visible_value(packed, hidden, i);
      if ((ending >> lane & 1) != 0) tile.hide_floor_after(last_position);
      visit(tile);
    });
  }
}

template <class Visit>
__device__ __forceinline__ void scan_sort_keys(const SortKey* sort_keys, int count, Window window, Visit visit) {
#pragma unroll 1
  for (int index = threadIdx.x; index < count; index += kThreads) {
    const SortKey sort_key = sort_keys[index];
    if (window.contains(sort_key)) visit(sort_key);
  }
}

template <class T, class Visit>
__device__ __forceinline__ void scan_edits(Window window, Visit visit) {
  if constexpr (kIsAdjusted<T>) scan_sort_keys(adjusted_storage().edits, adjusted_storage().edit_count, window, visit);
}

// Visits the CTA's members of a window: one by one if it has copied its candidates, and else in their tiles.
// Edits always come one by one.
template <class T, int kInFlight = 2 - kFewerInFlight<T>, class VisitMember, class VisitTile>
__device__ __forceinline__ void scan_slice(Window window, VisitMember visit_member, VisitTile visit_tile) {
  scan_edits<T>(window, visit_member);
  const Candidates& candidates = storage().candidates;
  if (candidates.replace_slice) return scan_sort_keys(candidate_list<T>(), candidates.count, window, visit_member);
  scan_row<T, kInFlight>(window, visit_tile);
}

}  // namespace sparsemla::gpu::sampling
