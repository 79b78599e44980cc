#pragma once

#include <cstddef>
#include <limits>
#include <optional>

#include "sparsemla/batch.h"
#include "sparsemla/cache.h"
#include "sparsemla/masks.h"

namespace sparsemla {

// The keys that each row attends to: dense without `indices`, else sparse.
struct Keys {
  PagedCache cache;
  Tensor indices;         // Optional int32 [T, k], or [T, G, k] for each of G key heads
  Tensor lengths;         // Optional int32 [T] or [T, G]
  bool physical = false;  // Whether `indices` are slots.
  int block = 1;          // Index i stands for the entries [i * block, (i + 1) * block).

  bool given() const { return cache.given(); }
};

struct AttentionArgs {
  Tensor q;       // bf16 or fp16 [T, H, width], or [T, H, value width] with `q_rope`; 16-byte aligned.
  Tensor q_rope;  // Optional [T, H, 64]; 16-byte aligned.
  Keys keys;
  Batch batch;                                            // Not needed for slots.
  float scale = std::numeric_limits<float>::quiet_NaN();  // Required.
  Keys extra;                                             // Optional.
  Mask mask;                                              // Causal unless given.
  Tensor sinks;                                           // Optional f32 [H]
  int splits = 0;                                         // 0 leaves the choice to the back end.
  bool batch_invariant = false;
  Tensor out;                    // [T, H, value width] in q's type; 16-byte aligned.
  Tensor lse;                    // f32 [T, H]
  Tensor max_logits;             // Optional f32 [T, H]
  std::optional<float> softcap;  // A scaled product x becomes softcap * tanh(x / softcap), before any bias.
  Tensor gate;                   // Optional floats in the shape of `out`, which their sigmoid multiplies.
};
Status attention(const AttentionArgs& args, const Execution& execution = {});
Status workspace_size(const AttentionArgs& args, Backend backend, size_t& bytes);

struct MergeAttentionArgs {
  Tensor outs;   // f32, bf16 or fp16 [parts, T, H, value width]
  Tensor lses;   // f32 [parts, T, H]
  Tensor sinks;  // Optional f32 [H]
  Tensor out;    // [T, H, value width] in the type of `outs`
  Tensor lse;    // f32 [T, H]
};
Status merge_attention(const MergeAttentionArgs& args, const Execution& execution = {});

}  // namespace sparsemla
