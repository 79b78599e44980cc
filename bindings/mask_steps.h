// A mask as the steps that build it. Unlike a Mask, these can be taken apart again and handed to XLA.
// A call has at most one mask, and keeps its steps.
#pragma once

#include <cstdint>
#include <vector>

#include "sparsemla/masks.h"

namespace sparsemla::python {

struct MaskStep {
  enum class Kind { kFull, kCausal, kWindow, kChunked, kPadding, kTree, kBias, kRelativeBias, kBoth, kEither };

  Kind kind = Kind::kFull;
  int64_t size = 0;
  bool causal = true;
  Tensor tensor;
};

// In prefix order: kBoth and kEither are followed by the steps of their two sides.
using MaskSteps = std::vector<MaskStep>;

// No steps give a mask that is not given.
Mask build_mask(const MaskSteps& steps);

}  // namespace sparsemla::python
