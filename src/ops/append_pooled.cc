#include "ops/batch_checks.h"
#include "ops/cache_checks.h"
#include "ops/dispatch.h"
#include "sparsemla/pools.h"

namespace sparsemla {
namespace ops {
namespace {

void describe_tail(Checker& check, const AppendPooledArgs& args, Axis& width, AppendPooledProblem& problem) {
  Axis slots{"slots"};
  Axis planes = Axis::fixed("planes", 2, "a tail of keys and gates");
  Axis ring{"ring", kMaxColumns};
  Axis requests = requests_of(problem.batch);
  problem.tail = check.output("tail", args.tail, args.keys.dtype, {slots, planes, ring, width}).any_rows();
  check.require(args.max_drafts.has_value(), "max_drafts is required; it is 0 if no token is ever taken back");
  const int32_t drafts = check.parameter("max_drafts", args.max_drafts.value_or(0), 0, kMaxColumns);
  check.require(ring.size >= problem.kpool + drafts, "tail has ring ", ring.size, ", but pools of ", problem.kpool,
                " tokens with max_drafts ", drafts, " need a ring of at least ", problem.kpool + drafts);
  problem.ring = ring.size;
  problem.tail_slot_count = slots.size;
  problem.tail_slots = check.optional_ints("tail_slots", args.tail_slots, requests);
}

bool describe(Checker& check, const AppendPooledArgs& args, AppendPooledProblem& problem) {
  problem.cache = check_cache(check, "cache", args.cache, CacheRole::kIndexer);
  problem.batch = check_batch(check, args.batch);
  check_page_table(check, "cache", args.cache, problem.batch, problem.cache);

  Axis rows = Axis::rows();
  Axis width = width_of(args.cache, problem.cache);
  Axis kpool{"kpool", kMaxPool, 1};
  problem.keys = check.input("keys", args.keys, kFloats, {rows, width}).any_rows();
  problem.gates = check.input("gates", args.gates, kFloats, {rows, width}).any_rows();
  if (args.gates.dtype != args.keys.dtype) {
    check.fail(StatusCode::kInvalidType, "gates has type ", args.gates.dtype, ", but keys has type ", args.keys.dtype,
               ", and tail stores both in one type");
  }
  problem.ape = check.input("ape", args.ape, DType::kFloat32, {kpool, width}).matrix<const float>();
  problem.rows = rows.size;
  problem.kpool = kpool.size;
  describe_tail(check, args, width, problem);

  check_write_options(check, args.cache, problem.cache, args.scale_rule, args.hadamard);
  problem.scale_rule = args.scale_rule;
  problem.hadamard = args.hadamard;
  return problem.rows > 0 && problem.batch.requests > 0;
}

constexpr Operation kAppendPooled("append_pooled", describe);

}  // namespace
}  // namespace ops

Status append_pooled(const AppendPooledArgs& args, const Execution& execution) {
  return ops::kAppendPooled.run(args, execution);
}

}  // namespace sparsemla
