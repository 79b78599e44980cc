#include "ops/cache_checks.h"
#include "ops/dispatch.h"
#include "sparsemla/cache.h"

namespace sparsemla {
namespace ops {
namespace {

bool describe(Checker& check, const GatherArgs& args, GatherProblem& problem) {
  problem.cache = check_cache(check, "cache", args.cache);
  Axis rows = Axis::rows();
  Axis width = width_of(args.cache, problem.cache);
  problem.slots = check.input("slots", args.slots, DType::kInt32, {rows}).pointer<const int32_t>();
  problem.rows = rows.size;
  problem.out = check.output("out", args.out, DType::kFloat32, {rows, width}).matrix<float>();
  return problem.rows > 0;
}

constexpr Operation kGather("gather", describe);

}  // namespace
}  // namespace ops

Status gather(const GatherArgs& args, const Execution& execution) { return ops::kGather.run(args, execution); }

}  // namespace sparsemla
