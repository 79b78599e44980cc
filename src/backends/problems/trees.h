// Checked arguments of the step that traces a tree, ahead of any operation that has one.
#pragma once

#include <cstdint>

#include "core/batch_view.h"
#include "masks/tree.h"

namespace sparsemla {

struct TraceTreeProblem {
  BatchView batch;
  const int32_t* parents = nullptr;
  int32_t rows = 0;
  masks::TreeNode* nodes = nullptr;
};

SPARSEMLA_PORTABLE void trace_tree_row(const TraceTreeProblem& problem, int32_t row) {
  problem.nodes[row] = masks::trace_tree_node(problem.batch.token(row), problem.parents);
}

}  // namespace sparsemla
