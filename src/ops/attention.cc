#include <cmath>

#include "ops/batch_checks.h"
#include "ops/cache_checks.h"
#include "ops/dispatch.h"
#include "ops/key_head_checks.h"
#include "ops/list_checks.h"
#include "ops/mask_access.h"
#include "sparsemla/attention.h"

namespace sparsemla {
namespace ops {
namespace {

constexpr DTypes kQueryTypes{DType::kBFloat16, DType::kFloat16};

// The axes that nearly every argument shares with q.
struct QueryAxes {
  Axis rows = Axis::rows();
  Axis heads = Axis::heads();
};

void describe_queries(Checker& check, const AttentionArgs& args, Axis width, QueryAxes& axes,
                      GroupedAttentionProblem& problem) {
  const auto check_part = [&](const char* name, const Tensor& part, DTypes dtypes, Axis& part_width) {
    return check.input(name, part, dtypes, {axes.rows, axes.heads, part_width}, kVectorAlignment)
        .cube<const uint16_t>();
  };
  const HeadShape head = problem.head_shape();
  axes.heads.most *= problem.key_heads();
  if (args.q_rope.given()) {
    Axis latent = Axis::fixed("width", head.value_width, "a latent");
    // If the keys have no rotary part, the sum below explains the mistake.
    Axis rope = head.rope_width() > 0 ? Axis::fixed("width", head.rope_width(), "a rotary part")
                                      : Axis{"width", kMaxColumns, 1};
    problem.q_latent = check_part("q_latent", args.q, kQueryTypes, latent);
    problem.q_rope = check_part("q_rope", args.q_rope, args.q.dtype, rope);
    check.require(latent.size + rope.size == width.size, "q_latent and q_rope together have width ",
                  latent.size + rope.size, ", but ", width.source, " has width ", width.size);
  } else {
    problem.q_latent = check_part("q", args.q, kQueryTypes, width);
    if (check.ok() && head.rope_width() > 0) {
      problem.q_rope = problem.q_latent;
      problem.q_rope.data += head.value_width;
    }
  }
  check.require(axes.heads.size % problem.key_heads() == 0, "q has ", Quantity{"heads", axes.heads.size},
                ", but needs a multiple of the ", problem.key_heads(), " key heads of keys.cache");
  problem.dtype = args.q.dtype;
  problem.rows = axes.rows.size;
  problem.heads = axes.heads.size;
  problem.width = width.size;
}

// All of `view` and `grouped` but their cache's data.
void describe_keys(Checker& check, const char* name, const Keys& keys, const BatchView& batch, Axis& rows,
                   KeysView& view, GroupedKeysView& grouped) {
  check_lists(check, name, {name, "."}, keys, rows, view, grouped);
  if (keys.physical) return;
  check.require(batch.given(), "batch is required unless the indices of ", name, " are physical");
  check_page_table(check, {name, ".cache"}, keys.cache, batch, view.cache);
}

void describe_extra(Checker& check, const Keys& extra, Axis& rows, GroupedAttentionProblem& problem) {
  KeyHeadsView& heads = problem.grouped_extra.heads;
  problem.extra.cache = check_cache_with_heads(check, {"extra", ".cache"}, extra.cache, heads, CacheRole::kAttention);
  check.require(heads.given() == problem.grouped_keys.heads.given(), "extra.cache has ",
                heads.given() ? "values, but keys.cache has none" : "no values, but keys.cache has them");
  check.require(heads.count == problem.grouped_keys.heads.count, "extra.cache has ", Quantity{"key heads", heads.count},
                ", but keys.cache has ", problem.key_heads());
  const HeadShape own = problem.extra.cache.layout.head_shape();
  const HeadShape due = problem.head_shape();
  check.require(own.key_width == due.key_width, "extra.cache has width ", own.key_width, ", but keys.cache has width ",
                due.key_width);
  check.require(own.value_width == due.value_width, "extra.cache has values of width ", own.value_width,
                ", but keys.cache has values of width ", due.value_width);
  describe_keys(check, "extra", extra, problem.batch, rows, problem.extra, problem.grouped_extra);
  check.require(extra.indices.given() || extra.lengths.given(), "extra is dense, so it needs lengths");
}

void describe_outputs(Checker& check, const AttentionArgs& args, QueryAxes& axes, GroupedAttentionProblem& problem) {
  auto& [rows, heads] = axes;
  Axis width = Axis::fixed("width", problem.head_shape().value_width, "the result");
  if (args.gate.given()) problem.gate = check.input("gate", args.gate, kFloats, {rows, heads, width}).any_rows();
  problem.out = check.output("out", args.out, args.q.dtype, {rows, heads, width}, kVectorAlignment).cube<uint16_t>();
  problem.lse = check.output("lse", args.lse, DType::kFloat32, {rows, heads}).matrix<float>();
  if (args.max_logits.given()) {
    problem.max_logits = check.output("max_logits", args.max_logits, DType::kFloat32, {rows, heads}).matrix<float>();
  }
}

bool describe(Checker& check, const AttentionArgs& args, GroupedAttentionProblem& problem) {
  QueryAxes axes;
  problem.keys.cache = check_cache_with_heads(check, {"keys", ".cache"}, args.keys.cache, problem.grouped_keys.heads,
                                              CacheRole::kAttention);
  describe_queries(check, args, width_of(args.keys.cache, problem.keys.cache), axes, problem);
  if (args.batch.given()) problem.batch = check_batch(check, args.batch);
  describe_keys(check, "keys", args.keys, problem.batch, axes.rows, problem.keys, problem.grouped_keys);
  problem.keys.bounded_by_request = true;
  if (args.extra.given()) describe_extra(check, args.extra, axes.rows, problem);

  if (args.keys.physical) {
    check.require(!args.mask.given(), "mask is given, but the keys are physical slots, which have no position");
  } else {
    MaskAccess::lower(check, args.mask, {axes.rows, axes.heads, requests_of(problem.batch)}, problem.mask);
  }

  check.require(std::isfinite(args.scale), "scale is ", args.scale, ", but must be given and finite");
  problem.scale = args.scale;
  problem.softcap = args.softcap.value_or(0.0F);
  check.require(!args.softcap.has_value() || (std::isfinite(problem.softcap) && problem.softcap > 0), "softcap is ",
                problem.softcap, ", but must be positive and finite");
  if (args.sinks.given()) {
    problem.sinks = check.input("sinks", args.sinks, DType::kFloat32, {axes.heads}).pointer<const float>();
  }
  problem.splits = check.parameter("splits", args.splits, 0, kMaxParts);
  problem.batch_invariant = args.batch_invariant;
  describe_outputs(check, args, axes, problem);
  return problem.rows > 0;
}

constexpr Operation kAttention("attention", describe);

}  // namespace
}  // namespace ops

Status attention(const AttentionArgs& args, const Execution& execution) { return ops::kAttention.run(args, execution); }

Status workspace_size(const AttentionArgs& args, Backend backend, size_t& bytes) {
  return ops::kAttention.workspace_size(args, backend, bytes);
}

}  // namespace sparsemla
