#include "ops/batch_checks.h"
#include "ops/cache_checks.h"
#include "ops/dispatch.h"
#include "ops/key_head_checks.h"
#include "ops/norm_rope_checks.h"
#include "sparsemla/cache.h"

namespace sparsemla {
namespace ops {
namespace {

void describe_pair(Checker& check, const AppendArgs& args, Axis& rows, AppendProblem& problem) {
  const HeadShape head = problem.cache.layout.head_shape();
  const Name kind = width_of(args.cache, problem.cache).source;
  check.require(head.value_width > 0 && head.rope_width() > 0, "rows is a pair, but the entries of ", kind,
                " of width ", head.key_width, " have no separate rotary part");
  Axis latent = Axis::fixed("width", head.value_width, "the latent part of an entry");
  Axis rope = Axis::fixed("width", head.rope_width(), "the rotary part of an entry");
  problem.values = check.input("rows.latent", args.rows, kFloats, {rows, latent}, kVectorAlignment).any_rows();
  problem.rope = check.input("rows.rope", args.rope, args.rows.dtype, {rows, rope}, kVectorAlignment).any_rows();
}

void describe_heads(Checker& check, const AppendArgs& args, int alignment, Axis& rows, AppendProblem& problem) {
  check.require(args.values.given() && !args.rope.given(),
                "cache has values, so rows must be a pair of keys and values");
  Axis heads = key_heads_of("cache", problem.key_heads);
  Axis width = Axis::fixed("width", problem.cache.layout.width(), "cache.data");
  Axis value_width = value_width_of(problem.cache);
  problem.values = check.input("rows.keys", args.rows, kFloats, {rows, heads, width}, alignment).any_rows();
  problem.head_values = check.input("rows.values", args.values, args.rows.dtype, {rows, heads, value_width}).any_rows();
}

bool describe(Checker& check, const AppendArgs& args, AppendProblem& problem) {
  problem.cache = check_cache_with_heads(check, "cache", args.cache, problem.key_heads);
  const bool has_heads = problem.key_heads.given();
  check.require(has_heads || !args.values.given(), "values are given, but cache has none");
  Axis rows = Axis::rows();
  Axis width = width_of(args.cache, problem.cache);
  const int alignment = args.norm.given() || args.rotation.given() ? kVectorAlignment : 1;
  if (has_heads) {
    describe_heads(check, args, alignment, rows, problem);
  } else if (args.rope.given()) {
    describe_pair(check, args, rows, problem);
  } else {
    problem.values = check.input("rows", args.rows, kFloats, {rows, width}, alignment).any_rows();
  }
  problem.rows = rows.size;
  problem.slots = check_index_vector(check, "slots", args.slots, rows);

  check.require(args.batch.given() || args.slots.given(), "batch or slots is required");
  if (args.batch.given()) problem.batch = check_batch(check, args.batch);
  if (!args.slots.given()) check_page_table(check, "cache", args.cache, problem.batch, problem.cache);
  problem.norm_rope = check_norm_rope(check, args.norm, args.rotation, args.batch, rows, width.size);

  if (has_heads) {
    check_write_with_heads(check, args.cache, args.scale_rule, args.hadamard);
  } else {
    check_write_options(check, args.cache, problem.cache, args.scale_rule, args.hadamard);
  }
  problem.scale_rule = args.scale_rule;
  problem.hadamard = args.hadamard;
  return problem.rows > 0;
}

constexpr Operation kAppend("append", describe);

}  // namespace
}  // namespace ops

Status append(const AppendArgs& args, const Execution& execution) { return ops::kAppend.run(args, execution); }

}  // namespace sparsemla
