#include "ops/batch_checks.h"
#include "ops/cache_checks.h"
#include "ops/dispatch.h"
#include "ops/norm_rope_checks.h"
#include "sparsemla/pools.h"

namespace sparsemla {
namespace ops {
namespace {

void describe_weights(Checker& check, const AppendPooledArgs& args, Axis& rows, Axis& width,
                      AppendPooledProblem& problem) {
  if (args.gates.given()) {
    problem.gates = check.input("gates", args.gates, kFloats, {rows, width}).any_rows();
    if (args.gates.dtype != args.keys.dtype) {
      check.fail(StatusCode::kInvalidType, "gates has type ", args.gates.dtype, ", but keys has type ", args.keys.dtype,
                 ", and tail stores both in one type");
    }
  }
  check.require(args.gates.given() || !args.ape.given(), "ape is given, but there are no gates to add it to");
  check.require(args.kpool.has_value() || args.ape.given(), "kpool is required without ape");
  Axis kpool = args.kpool ? Axis::fixed("rows", check.parameter("kpool", *args.kpool, 1, kMaxPool), "a pool of kpool")
                          : Axis{"kpool", kMaxPool, 1};
  if (args.ape.given())
    problem.ape = check.input("ape", args.ape, DType::kFloat32, {kpool, width}).matrix<const float>();
  problem.kpool = kpool.size;
}

void describe_tail(Checker& check, const AppendPooledArgs& args, Axis& width, AppendPooledProblem& problem) {
  Axis slots{"slots"};
  Axis planes =
      Axis::fixed("planes", problem.planes(), problem.gated() ? "a tail of keys and gates" : "a tail without gates");
  Axis ring{"ring", kMaxColumns};
  Axis requests = requests_of(problem.batch);
  problem.tail = check.output("tail", args.tail, args.keys.dtype, {slots, planes, ring, width}).any_rows();
  check.require(args.max_drafts.has_value(), "max_drafts is required; it is 0 if no token is ever taken back");
  const int32_t drafts = check.parameter("max_drafts", args.max_drafts.value_or(0), 0, kMaxColumns);
  const int32_t needed = problem.lookback() + problem.kpool + drafts;
  check.require(ring.size >= needed, "tail has ring ", ring.size, ", but ", args.overlap ? "overlapping " : "",
                "pools of ", problem.kpool, " tokens with max_drafts ", drafts, " need a ring of at least ", needed);
  problem.ring = ring.size;
  problem.tail_slot_count = slots.size;
  problem.tail_slots = check.optional_ints("tail_slots", args.tail_slots, requests);
}

bool describe(Checker& check, const AppendPooledArgs& args, AppendPooledProblem& problem) {
  check.require(!args.cache.values.given(), "cache.values is given, but pools have no values");
  problem.cache = check_cache(check, "cache", args.cache);
  problem.batch = check_batch(check, args.batch);
  check_page_table(check, "cache", args.cache, problem.batch, problem.cache);

  problem.overlap = args.overlap;
  Axis rows = Axis::rows();
  Axis width = args.overlap ? Axis::fixed("width", problem.token_width(), "a token of overlapping pools in this cache")
                            : width_of(args.cache, problem.cache);
  problem.keys = check.input("keys", args.keys, kFloats, {rows, width}).any_rows();
  problem.rows = rows.size;
  describe_weights(check, args, rows, width, problem);
  describe_tail(check, args, width, problem);
  problem.norm_rope = check_norm_rope(check, args.norm, args.rotation, args.batch, rows, problem.cache.layout.width());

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
