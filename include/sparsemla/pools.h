#pragma once

#include <optional>

#include "sparsemla/batch.h"
#include "sparsemla/cache.h"

namespace sparsemla {

struct AppendPooledArgs {
  PagedCache cache;  // index_fp8
  Tensor keys;       // f32, bf16 or fp16 [T, width]
  Tensor gates;      // [T, width] in the keys' type
  Tensor ape;        // f32 [kpool, width]
  Tensor tail;       // [slots, 2, ring, width] in the keys' type; updated in place.
  Batch batch;
  Tensor tail_slots;  // Optional int32 [requests]
  ScaleRule scale_rule = ScaleRule::kPow2;
  bool hadamard = false;
  // Required: the most tokens of a request that a later call may take back. The ring must hold kpool + max_drafts.
  std::optional<int> max_drafts;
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
