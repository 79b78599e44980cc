#pragma once

#include <cstddef>
#include <limits>

#include "sparsemla/batch.h"
#include "sparsemla/cache.h"
#include "sparsemla/masks.h"

namespace sparsemla {

// The keys that each row attends to: dense without `indices`, else sparse.
struct Keys {
  PagedCache cache;
  Tensor indices;         // Optional int32 [T, k]
  Tensor lengths;         // Optional int32 [T]
  bool physical = false;  // Whether `indices` are slots.

  bool given() const { return cache.given(); }
};

struct AttentionArgs {
  Tensor q;       // bf16 or fp16 [T, H, width], or [T, H, 512] with `q_rope`; 16-byte aligned.
  Tensor q_rope;  // Optional [T, H, 64]; 16-byte aligned.
  Keys keys;
  Batch batch;                                            // Not needed for slots.
  float scale = std::numeric_limits<float>::quiet_NaN();  // Required.
  Keys extra;                                             // Optional.
  Mask mask;                                              // Causal unless given.
  Tensor sinks;                                           // Optional f32 [H]
  int splits = 0;                                         // 0 leaves the choice to the back end.
  bool batch_invariant = false;
  Tensor out;         // [T, H, 512] in q's type; 16-byte aligned.
  Tensor lse;         // f32 [T, H]
  Tensor max_logits;  // Optional f32 [T, H]
};
Status attention(const AttentionArgs& args, const Execution& execution = {});
Status workspace_size(const AttentionArgs& args, Backend backend, size_t& bytes);

struct MergeAttentionArgs {
  Tensor outs;   // f32, bf16 or fp16 [parts, T, H, 512]
  Tensor lses;   // f32 [parts, T, H]
  Tensor sinks;  // Optional f32 [H]
  Tensor out;    // [T, H, 512] in the type of `outs`
  Tensor lse;    // f32 [T, H]
};
Status merge_attention(const MergeAttentionArgs& args, const Execution& execution = {});

}  // namespace sparsemla
