// The arithmetic of index scores, on a tile of keys.
#pragma once

#include <cstdint>

#include "backends/cpu/simd/panels.h"
#include "formats/index_plain.h"

namespace sparsemla::cpu {

struct PackedIndexQuery {
  QueryPanels panels;        // With room for a word for each channel of a head.
  float* weights = nullptr;  // One for each padded head.
};

struct IndexTile {
  static constexpr int kKeys = 2 * kKeyStrip;
  static constexpr int kWidthStep = 2 * kPanelHeads;  // Keys are decoded in whole vectors of channel pairs.
  // No power of two, or narrow keys would crowd into a few of the cache's sets.
  static constexpr int kKeyStride = formats::kWidestIndexKey + kPanelHeads;

  alignas(64) float words[kKeys][kKeyStride];
  DType dtype = DType::kFloat8E4M3;  // Of the queries that the words suit.
  int count = 0;
};

// q . key for each key of a tile, in rows of a query's padded heads.
struct IndexProducts {
  alignas(64) float dots[IndexTile::kKeys * kMaxHeads];
  int count = 0;
};

// The words of a packed head.
int index_depth(const Layout& layout);

// `query` comes with its memory, head count and depth set. `q` holds heads that suit the layout, `head_stride`
// bytes apart. Null weights are ones.
void pack_index_query(const uint8_t* q, int64_t head_stride, const Layout& layout, const float* weights,
                      const PackedIndexQuery& query);

// Fills the tile with `count` e4m3 or bf16 keys, without their scales.
void decode_index_keys(const uint8_t* const* keys, int count, const Layout& layout, IndexTile& tile);

// Fills the tile with `count` index_fp4 keys, whose e8m0 scales are at `exponents`. Each key is divided by a power of
// two that brings it well within the range of f32, and `scales` gets that.
void decode_fp4_keys(const uint8_t* const* keys, const uint8_t* const* exponents, int count, IndexTile& tile,
                     float* scales);

void multiply_index_tile(const IndexTile& tile, const PackedIndexQuery& query, IndexProducts& products);

// sums[key] = the sum over `heads` of weight * (q . key), where with `relu` a negative product counts as 0.
void sum_index_products(const IndexProducts& products, const PackedIndexQuery& query, Range heads, bool relu,
                        float* sums);

}  // namespace sparsemla::cpu
