// Which results the merge_attention kernel takes.
#pragma once

#include <string>

#include "backends/backend.h"
#include "formats/head_shape.h"

namespace sparsemla::gpu::attention {

inline Status can_merge(const MergeAttentionProblem& problem) {
  if (problem.value_width == kMlaHead.value_width) return {};
  return {StatusCode::kUnsupported, "values have width " + std::to_string(problem.value_width) + ", but it needs " +
                                        std::to_string(kMlaHead.value_width)};
}

}  // namespace sparsemla::gpu::attention
