#include "ops/dispatch.h"
#include "ops/indexer_checks.h"
#include "sparsemla/indexer.h"

namespace sparsemla {
namespace ops {
namespace {

bool describe(Checker& check, const IndexScoresArgs& args, IndexScoresProblem& problem) {
  Axis rows = Axis::rows();
  problem.scoring = check_index_query(check, args.query, rows);
  problem.options = check_scoring_options(check, args.query, rows, problem.scoring.heads);
  const Axis capacity = Axis::fixed("columns", problem.scoring.cache.capacity(), "the cache's capacity");
  const CheckedTensor out = check_group_rows(check, "out", args.out, DType::kFloat32, rows, problem.options, capacity);
  problem.out = out.matrix<float>();
  if (problem.options.has_group_axis) problem.out_group_stride = out.stride(1);
  return rows.size > 0 && capacity.size > 0;
}

constexpr Operation kIndexScores("index_scores", describe);

}  // namespace
}  // namespace ops

Status index_scores(const IndexScoresArgs& args, const Execution& execution) {
  return ops::kIndexScores.run(args, execution);
}

Status workspace_size(const IndexScoresArgs& args, Backend backend, size_t& bytes) {
  return ops::kIndexScores.workspace_size(args, backend, bytes);
}

}  // namespace sparsemla
