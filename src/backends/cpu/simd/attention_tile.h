// The arithmetic of attention: one step of the online softmax, on a tile of keys.
#pragma once

#include "backends/cpu/simd/panels.h"
#include "formats/head_shape.h"

namespace sparsemla::cpu {

// The products take their strides as constants, so the tile is compiled for one shape. Narrower keys fit too.
inline constexpr int kTileKeyWidth = kMlaHead.key_width;
inline constexpr int kTileValueWidth = kMlaHead.value_width;

struct alignas(64) AttentionTile {
  static constexpr int kKeys = 4 * kKeyStrip;

  float keys[kKeys * kTileKeyWidth];  // Dequantised, in rows of kTileKeyWidth.
  float biases[kKeys * kMaxHeads];    // In rows of the padded head count; read only if `biased`.
  float logits[kKeys * kMaxHeads];    // Scratch.
  int count;
  bool biased;
};

// The softmax of one token over some of its keys. Each array has an entry or a row for every padded head.
struct PartialAttention {
  float* maxima = nullptr;  // The largest logit.
  float* sums = nullptr;    // Of exp(logit - maximum); 0 while the head has seen no key.
  float* values = nullptr;  // The same sum with each term times its key's value.
};

void attend_tile(AttentionTile& tile, const QueryPanels& queries, float scale, const PartialAttention& partial);

// sum += factor * values, over kTileValueWidth channels.
void add_scaled_values(const float* values, float factor, float* sum);

}  // namespace sparsemla::cpu
