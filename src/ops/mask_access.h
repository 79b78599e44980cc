#pragma once

#include <cstdint>

#include "masks/mask_view.h"
#include "ops/checker.h"
#include "sparsemla/masks.h"

namespace sparsemla {

// The library's side of Mask: making its parts, and lowering it to what back ends take.
struct MaskAccess {
  enum class Kind { kFull, kCausal, kCausalWindow, kOpenWindow, kChunked, kPadding, kTree, kBias, kRelativeBias };

  // The sizes of the call that the mask's tensors must match.
  struct Axes {
    ops::Axis rows;
    ops::Axis heads;
    ops::Axis requests;
  };

  static Mask of(Kind kind, int64_t size = 0, const Tensor& tensor = {});
  static Mask both(const Mask& a, const Mask& b);
  static Mask either(const Mask& a, const Mask& b);

  // A mask that was not given is causal.
  static void lower(ops::Checker& check, const Mask& mask, Axes axes, masks::MaskView& view);

  // For the indexer, whose mask is causal or one tree. Returns that tree's parents, or null.
  static const Tensor* lone_tree(ops::Checker& check, const Mask& mask);

 private:
  static const Mask& or_default(const Mask& mask);
  static Mask failed(const char* error);
  static Mask with_parts_of(const Mask& a, const Mask& b);
  static bool has_bias(const Mask& mask);
};

}  // namespace sparsemla
