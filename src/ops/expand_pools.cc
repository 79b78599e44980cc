#include "ops/batch_checks.h"
#include "ops/dispatch.h"
#include "ops/indexer_checks.h"
#include "sparsemla/pools.h"

namespace sparsemla {
namespace ops {
namespace {

bool describe(Checker& check, const ExpandPoolsArgs& args, ExpandPoolsProblem& problem) {
  Axis rows = Axis::rows();
  Axis pools{"pools", kMaxColumns};
  problem.pool_ids = check.input("pool_ids", args.pool_ids, DType::kInt32, {rows, pools}).matrix<const int32_t>();
  problem.rows = rows.size;
  problem.pools = pools.size;
  problem.batch = check_batch(check, args.batch);
  problem.kpool = check.parameter("kpool", args.kpool, 1, kMaxPool);
  problem.always_select_tail = args.always_select_tail;
  problem.packed = args.packed;
  Axis columns = expanded_columns(check, pools.size, problem.kpool, args.always_select_tail);
  problem.out = check.output("out", args.out, DType::kInt32, {rows, columns}).matrix<int32_t>();
  return rows.size > 0 && columns.size > 0;
}

constexpr Operation kExpandPools("expand_pools", describe);

}  // namespace
}  // namespace ops

Status expand_pools(const ExpandPoolsArgs& args, const Execution& execution) {
  return ops::kExpandPools.run(args, execution);
}

}  // namespace sparsemla
