#pragma once

#include <optional>

#include "sparsemla/batch.h"
#include "sparsemla/cache.h"

namespace sparsemla {

// A token has the cache's width, or with `overlap` twice that.
struct AppendPooledArgs {
  PagedCache cache;
  Tensor keys;   // f32, bf16 or fp16 [T, width]
  Tensor gates;  // Optional [T, width] in the keys' type. Without them a pool is the mean of its keys.
  Tensor ape;    // Optional f32 [kpool, width]
  Tensor tail;   // [slots, 2, ring, width] in the keys' type, or [slots, 1, ...] without gates; updated in place.
  Batch batch;
  Tensor tail_slots;  // Optional int32 [requests]
  ScaleRule scale_rule = ScaleRule::kPow2;
  bool hadamard = false;
  // Required: the most tokens of a request that a later call may take back. The ring must hold them and a pool, or with
  // `overlap` two.
  std::optional<int> max_drafts;
  std::optional<int> kpool;  // Required without `ape`.
  bool overlap = false;      // Whether a pool takes its tokens' second halves, and the previous pool's first halves.
  Norm norm;                 // Optional.
  Rotation rotation;         // Optional; at the position of the pool's first token.
};
Status append_pooled(const AppendPooledArgs& args, const Execution& execution = {});

struct ExpandPoolsArgs {
  Tensor pool_ids;  // int32 [T, n]
  Batch batch;
  int kpool = 1;
  bool always_select_tail = false;
  bool packed = false;
  Tensor out;  // int32 [T, n * kpool], plus kpool - 1 columns with the tail
};
Status expand_pools(const ExpandPoolsArgs& args, const Execution& execution = {});

}  // namespace sparsemla
