// The arithmetic of attention: one step of the online softmax, on a tile of keys.
#pragma once

#include "backends/cpu/simd/panels.h"
#include "formats/head_shape.h"

namespace sparsemla::cpu {

// The products take their strides as constants, so the tile is compiled for one shape. Narrower keys fit too,
// and so does a key with a value of its own behind it.
inline constexpr int kTileKeyWidth = kMlaHead.key_width;
inline constexpr int kTileValueWidth = kMlaHead.value_width;
inline constexpr int kValueWidthStep = 32;

struct alignas(64) AttentionTile {
  static constexpr int kKeys = 4 * kKeyStrip;

  float keys[kKeys * kTileKeyWidth];  // Dequantised, in rows of kTileKeyWidth.
  float biases[kKeys * kMaxHeads];    // In rows of the padded count of Q rows; read only if `biased`.
  float logits[kKeys * kMaxHeads];    // Scratch.
  int count;
  bool biased;
};

// What all tiles of a call share.
struct TileParameters {
  float scale = 1.0F;
  float softcap = 0.0F;  // 0 without one.
  int value_offset = 0;  // Within a row of the tile.
  int value_width = 0;   // A multiple of kValueWidthStep.
};

// The softmax over some of the keys. Each array has an entry or a row for every padded Q row: a head of a token.
struct PartialAttention {
  float* maxima = nullptr;  // The largest logit.
  float* sums = nullptr;    // Of exp(logit - maximum); 0 while the head has seen no key.
  float* values = nullptr;  // The same sum with each term times its key's value.
};

void attend_tile(AttentionTile& tile, const QueryPanels& queries, const TileParameters& parameters,
                 const PartialAttention& partial);

// sum += factor * values, over `width` channels.
void add_scaled_values(const float* values, int width, float factor, float* sum);

// values *= sigmoid(gates), likewise.
void apply_gates(const float* gates, int width, float* values);

}  // namespace sparsemla::cpu
