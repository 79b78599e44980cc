// The arithmetic of index scores, on a tile of keys.
#pragma once

#include <cstdint>

#include "backends/cpu/simd/panels.h"

namespace sparsemla::cpu {

struct PackedIndexQuery {
  QueryPanels panels;        // With room for kMaxIndexWidth words a head.
  float* weights = nullptr;  // One for each padded head.
};

struct IndexTile {
  static constexpr int kKeys = 2 * kKeyStrip;
  static constexpr int kWidthStep = 2 * kPanelHeads;  // Keys are decoded in whole vectors of channel pairs.

  alignas(64) float words[kKeys][kMaxIndexWidth];
  int count = 0;
};

// `query` comes with its memory and head count set. `q` holds e4m3 heads of `width` channels.
void pack_index_query(const uint8_t* q, int64_t head_stride, int width, const float* weights, PackedIndexQuery& query);

// Fills the tile with `count` e4m3 keys, without their scales.
void decode_index_keys(const uint8_t* const* keys, int count, int width, IndexTile& tile);

// sums[key] = the sum over heads of weight * max(0, q . key)
void score_index_tile(const IndexTile& tile, const PackedIndexQuery& query, float* sums);

}  // namespace sparsemla::cpu
