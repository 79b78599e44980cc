#include "ops/trees.h"

#include <algorithm>
#include <span>

#include "core/status_macros.h"

namespace sparsemla::ops {

Trees::Trees(GroupedAttentionProblem& problem) : batch_(&problem.batch), view_(&problem.mask.tree) {
  for (const masks::Rule& rule : std::span(problem.mask.rules, problem.mask.rule_count)) {
    if (rule.kind == masks::RuleKind::kTree) parents_[count_++] = rule.values;
  }
}

Trees::Trees(ScoringView& scoring)
    : batch_(&scoring.batch), view_(&scoring.tree), parents_{scoring.parents}, count_(scoring.tree.given() ? 1 : 0) {}

Status Trees::trace(const BackendChoice& choice, const Launch& launch) const {
  if (count_ == 0) return {};
  const KernelTable* table = *std::find_if(choice.tables.begin(), choice.tables.end(), [](const KernelTable* table) {
    return table->find<TraceTreeProblem>().run != nullptr;
  });
  auto* nodes = reinterpret_cast<masks::TreeNode*>(launch.workspace + offset(launch.workspace_bytes));
  view_->nodes = nodes;
  for (const int32_t* parents : std::span(parents_).first(count_)) {
    SPARSEMLA_TRY(table->find<TraceTreeProblem>().run({*batch_, parents, view_->rows, nodes}, launch));
    nodes += view_->rows;
  }
  return {};
}

}  // namespace sparsemla::ops
