#include "mask_steps.h"

#include <cstddef>

namespace sparsemla::python {
namespace {

Mask build_next(const MaskSteps& steps, size_t& next) {
  if (next == steps.size()) return {};
  const MaskStep& step = steps[next++];
  switch (step.kind) {
    using enum MaskStep::Kind;
    case kFull: return masks::full();
    case kCausal: return masks::causal();
    case kWindow: return masks::sliding_window(step.size, step.causal);
    case kChunked: return masks::chunked(step.size);
    case kPadding: return masks::padding(step.tensor);
    case kTree: return masks::tree(step.tensor);
    case kBias: return masks::bias(step.tensor);
    case kRelativeBias: return masks::relative_bias(step.tensor);
    case kBoth:
    case kEither: break;
  }
  const Mask left = build_next(steps, next);
  const Mask right = build_next(steps, next);
  return step.kind == MaskStep::Kind::kBoth ? left & right : left | right;
}

}  // namespace

Mask build_mask(const MaskSteps& steps) {
  size_t next = 0;
  return build_next(steps, next);
}

}  // namespace sparsemla::python
