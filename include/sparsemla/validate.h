#pragma once

#include "sparsemla/attention.h"
#include "sparsemla/batch.h"
#include "sparsemla/cache.h"

namespace sparsemla {

// The integer tensors of a step. Those that are given are checked, except in padding rows.
struct ValidateArgs {
  Batch batch;    // Not needed if there are only slots to check.
  Keys keys;      // The cache, and optionally its indices and lengths.
  int kpool = 1;  // The tokens that one entry of the cache stands for.
  // Refuses holes within a request's length, a page that a request lists twice, and a slot that two requests' new
  // tokens share. Leave it off where holes are meant, as in context parallelism.
  bool require_pages = false;
  Tensor slots;       // Optional, as for append.
  Tensor tail;        // Optional, as for append_pooled. Every request with new tokens must have its own slot in it.
  Tensor tail_slots;  // Optional, with `tail`.
  Tensor parents;     // Optional, as for masks::tree.
};

// Names a wrong value. The one operation that waits for the stream.
Status validate(const ValidateArgs& args, const Execution& execution = {});

}  // namespace sparsemla
