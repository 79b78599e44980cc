#include "ops/dispatch.h"
#include "ops/indexer_checks.h"
#include "sparsemla/indexer.h"

namespace sparsemla {
namespace ops {
namespace {

bool describe(Checker& check, const MergeTopKArgs& args, MergeTopKProblem& problem) {
  Axis parts{"parts", kMaxParts};
  Axis rows = Axis::rows();
  Axis columns = Axis::columns();
  problem.scores = check.input("scores", args.scores, DType::kFloat32, {parts, rows, columns}).cube<const float>();
  problem.indices = check.input("indices", args.indices, DType::kInt32, {parts, rows, columns}).cube<const int32_t>();
  check.parameter("the number of columns in all parts", int64_t{parts.size} * columns.size, 0, kMaxColumns);
  problem.parts = parts.size;
  problem.rows = rows.size;
  problem.candidates = columns.size;
  problem.k = check.parameter("k", args.k, 0, kMaxColumns);
  problem.out =
      check_selection(check, "out", args.out, rows, {}, Axis::fixed("columns", problem.k, "the result"), problem.k);
  return problem.rows > 0;
}

constexpr Operation kMergeTopK("merge_top_k", describe);

}  // namespace
}  // namespace ops

Status merge_top_k(const MergeTopKArgs& args, const Execution& execution) {
  return ops::kMergeTopK.run(args, execution);
}

Status workspace_size(const MergeTopKArgs& args, Backend backend, size_t& bytes) {
  return ops::kMergeTopK.workspace_size(args, backend, bytes);
}

}  // namespace sparsemla
