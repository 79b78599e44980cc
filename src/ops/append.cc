#include "ops/batch_checks.h"
#include "ops/cache_checks.h"
#include "ops/dispatch.h"
#include "sparsemla/cache.h"

namespace sparsemla {
namespace ops {
namespace {

bool describe(Checker& check, const AppendArgs& args, AppendProblem& problem) {
  problem.cache = check_cache(check, "cache", args.cache);
  Axis rows = Axis::rows();
  Axis width = width_of(args.cache, problem.cache);
  problem.values = check.input("rows", args.rows, kFloats, {rows, width}).any_rows();
  problem.rows = rows.size;
  problem.slots = check.optional_ints("slots", args.slots, rows);

  check.require(args.batch.given() || args.slots.given(), "batch or slots is required");
  if (args.batch.given()) problem.batch = check_batch(check, args.batch);
  if (!args.slots.given()) check_page_table(check, "cache", args.cache, problem.batch, problem.cache);

  check_write_options(check, args.cache, problem.cache, args.scale_rule, args.hadamard);
  problem.scale_rule = args.scale_rule;
  problem.hadamard = args.hadamard;
  return problem.rows > 0;
}

constexpr Operation kAppend("append", describe);

}  // namespace
}  // namespace ops

Status append(const AppendArgs& args, const Execution& execution) { return ops::kAppend.run(args, execution); }

}  // namespace sparsemla
