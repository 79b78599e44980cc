// What the adjusted kernel keeps in shared memory after the plain kernel's Storage.
//
// It reads tiles as they are in memory, and hides the logits that are not allowed or that a bias or a penalty changes.
// The changed ones are its *edits*: a list of sort keys that every pass reads beside the tiles.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/sampling/storage.cuh"

namespace sparsemla::gpu::sampling {

// As the T of a pass, it stands for a row of Element that is read in this way.
template <class Element>
struct Adjusted {
  Element element;
};

template <class T>
struct RowTraits {
  using Element = T;
  static constexpr bool kAdjusted = false;
};

template <class E>
struct RowTraits<Adjusted<E>> {
  using Element = E;
  static constexpr bool kAdjusted = true;
};

template <class T>
inline constexpr bool kIsAdjusted = RowTraits<T>::kAdjusted;

inline constexpr int kTileWords = kTileSize / 32;

// The state of rejection sampling. After any number of refusals a token has max(mass - taken * q, 0) left.
struct Rejection {
  const float* q;  // The row of draft probabilities.
  float taken;
  int32_t child;
  uint32_t stream;    // Of the child's random number.
  uint32_t position;  // Of its draft, or kLastPosition.
  SortKey draft;      // Its sort key, if this CTA has it and the filters keep it.
};

// Other CTAs read `raw_stats`, `rejection.draft`, `terms`, `mass`, `rank` and the raw tile keys.
struct alignas(16) AdjustedStorage {
  uint4 raw_stats;  // Like Storage::slice_stats, of the raw logits.
  uint4 terms;      // The two parts of this CTA's share of the logprobs' sum, as fields.
  uint4 mass;
  Key best_sample;
  RowPlace place;
  int32_t tile_slots;    // The length of the arrays with an entry for each tile.
  int32_t cache_offset;  // Where the tile cache begins, in vectors after Storage.
  bool sums_raw_tiles;
  bool needs_distribution;
  uint32_t entries_before;  // The entries of bias and history that fall to earlier CTAs.
  uint32_t edit_count;
  uint32_t rank;     // This CTA's logits up to the token.
  SortKey* edits;    // In shared memory if they fit, else in the workspace.
  SortKey kept_end;  // Nothing after it passes top_k and top_p.
  SortKey token;
  Rejection rejection;

  // A bit for each position of the slice.
  __device__ uint32_t* hidden() { return reinterpret_cast<uint32_t*>(this + 1); }
  __device__ Key* raw_tile_keys() { return hidden() + tile_slots * kTileWords; }

  // The index of each tile's first edit, until the first pass.
  __device__ uint32_t* first_edits() { return raw_tile_keys() + tile_slots; }
  __device__ SortKey* shared_edits() { return reinterpret_cast<SortKey*>(first_edits() + tile_slots); }
};

static_assert(kAdjustedTileBytes == (kTileWords + 2) * sizeof(uint32_t));
static_assert(sizeof(Storage) + sizeof(AdjustedStorage) <= kAdjustedStorageBytes);

__device__ __forceinline__ AdjustedStorage& adjusted_storage() {
  return *reinterpret_cast<AdjustedStorage*>(&storage() + 1);
}

// A barrier must follow.
__device__ __forceinline__ void clear_hidden(int tiles) {
  auto* vectors = reinterpret_cast<uint4*>(adjusted_storage().hidden());
#pragma unroll 1
  for (int vector = threadIdx.x; vector < tiles * (kTileWords / 4); vector += kThreads) vectors[vector] = {};
}

// The rank of the CTA whose slice has a position of the row.
__device__ __forceinline__ int owner_of(uint32_t position) {
  const Partition& partition = storage().slice.partition;
  return static_cast<int>(position >> (kTileBits + partition.segment_shift)) / partition.segments_per_cta;
}

}  // namespace sparsemla::gpu::sampling
