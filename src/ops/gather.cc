#include "ops/cache_checks.h"
#include "ops/dispatch.h"
#include "ops/key_head_checks.h"
#include "sparsemla/cache.h"

namespace sparsemla {
namespace ops {
namespace {

bool describe(Checker& check, const GatherArgs& args, GatherProblem& problem) {
  problem.cache = check_cache_with_heads(check, "cache", args.cache, problem.key_heads);
  Axis rows = Axis::rows();
  Axis width = width_of(args.cache, problem.cache);
  problem.slots = check.input("slots", args.slots, DType::kInt32, {rows}).pointer<const int32_t>();
  problem.rows = rows.size;
  if (problem.key_heads.given()) {
    Axis heads = key_heads_of("cache", problem.key_heads);
    Axis value_width = value_width_of(problem.cache);
    problem.out_keys = check.output("out.keys", args.out, DType::kFloat32, {rows, heads, width}).cube<float>();
    problem.out_values =
        check.output("out.values", args.out_values, DType::kFloat32, {rows, heads, value_width}).cube<float>();
  } else {
    check.require(!args.out_values.given(), "out_values is given, but cache has no values");
    problem.out = check.output("out", args.out, DType::kFloat32, {rows, width}).matrix<float>();
  }
  return problem.rows > 0;
}

constexpr Operation kGather("gather", describe);

}  // namespace
}  // namespace ops

Status gather(const GatherArgs& args, const Execution& execution) { return ops::kGather.run(args, execution); }

}  // namespace sparsemla
