// A mask as the steps that build it. Unlike a Mask, these can be taken apart again and handed to XLA.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "sparsemla/attention.h"
#include "sparsemla/indexer.h"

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

// The arguments of an operation that takes a mask, with its steps.
template <class Args>
struct Masked : Args {
  MaskSteps mask_steps;

  void set_mask(MaskSteps steps) {
    mask_steps = std::move(steps);
    if (mask_steps.empty()) return;
    if constexpr (requires { this->query; }) {
      this->query.mask = build_mask(mask_steps);
    } else {
      this->mask = build_mask(mask_steps);
    }
  }
};

}  // namespace sparsemla::python
