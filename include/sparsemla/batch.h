#pragma once

#include "sparsemla/tensor.h"

namespace sparsemla {

// Which rows of the per-token tensors belong to which request, and how long each request is.
struct Batch {
  Tensor row_offsets;    // int32 [requests + 1]
  Tensor cache_lengths;  // int32 [requests]
  bool lengths_include_new = false;
  Tensor cache_starts;  // Optional int32 [requests], added to positions before a mask sees them.

  bool given() const { return row_offsets.given(); }
};

}  // namespace sparsemla
