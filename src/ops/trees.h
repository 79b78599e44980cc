// The trees of a call. They are traced into the workspace, behind the kernel's own part, before the kernel runs.
#pragma once

#include <array>
#include <cstddef>

#include "ops/backends.h"

namespace sparsemla::ops {

class Trees {
 public:
  template <class Problem>
  explicit Trees(Problem& /*problem*/) {}
  explicit Trees(GroupedAttentionProblem& problem);
  explicit Trees(IndexScoresProblem& problem) : Trees(problem.scoring) {}
  explicit Trees(SelectProblem& problem) : Trees(problem.scoring) {}

  size_t workspace_size(size_t kernel_bytes) const {
    return count_ == 0 ? kernel_bytes : offset(kernel_bytes) + sizeof(masks::TreeNode) * view_->rows * count_;
  }

  // Points the problem at the nodes. `launch` is the kernel's.
  Status trace(const BackendChoice& choice, const Launch& launch) const;

 private:
  explicit Trees(ScoringView& scoring);

  static size_t offset(size_t kernel_bytes) { return round_up(kernel_bytes, alignof(masks::TreeNode)); }

  const BatchView* batch_ = nullptr;
  masks::TreeView* view_ = nullptr;
  std::array<const int32_t*, masks::MaskView::kMaxRules> parents_{};
  int count_ = 0;
};

}  // namespace sparsemla::ops
