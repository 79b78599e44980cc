// A norm and a rotary position embedding (RoPE). An operation that takes both applies them in that order, in f32.
#pragma once

#include <limits>
#include <optional>

#include "sparsemla/batch.h"
#include "sparsemla/execution.h"
#include "sparsemla/status.h"
#include "sparsemla/tensor.h"

namespace sparsemla {

enum class NormKind { kNone, kRms, kLayer };

// Over the n channels from `start` up to `end`, which are multiples of 8.
struct Norm {
  NormKind kind = NormKind::kNone;
  Tensor weight;                                        // Optional f32, bf16 or fp16 [n]; 16-byte aligned.
  Tensor bias;                                          // Likewise.
  float eps = std::numeric_limits<float>::quiet_NaN();  // Required.
  bool unit_offset = false;                             // Whether the gain is 1 + weight.
  int start = 0;
  std::optional<int> end;  // The row's width unless given.

  bool given() const { return kind != NormKind::kNone; }
};

enum class RotatedChannels { kLast, kFirst };

// Of n channels, a multiple of 16.
struct Rotation {
  Tensor table;              // f32 [positions, n]: n / 2 cosines, then n / 2 sines; 16-byte aligned.
  Tensor positions;          // Optional int32 or int64 [T], in place of the batch's.
  bool interleaved = false;  // Whether pair i is channels 2i and 2i + 1, or else i and i + n / 2.
  RotatedChannels channels = RotatedChannels::kLast;
  bool inverse = false;

  bool given() const { return table.given(); }
};

struct NormRopeArgs {
  Tensor x;     // f32, bf16 or fp16 [T, heads, width] or [T, width]; 16-byte aligned.
  Batch batch;  // Needed for a rotation without positions.
  Norm norm;
  Rotation rotation;
  Tensor out;  // In x's shape and type; 16-byte aligned. It may be x itself.
};
Status norm_rope(const NormRopeArgs& args, const Execution& execution = {});

}  // namespace sparsemla
