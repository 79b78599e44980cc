#include "formats/formats.h"
#include "ops/dispatch.h"
#include "sparsemla/attention.h"

namespace sparsemla {
namespace ops {
namespace {

// The width of `outs` if some format's values have it. Otherwise the usual one, which the error then names.
int32_t value_width_of(const Tensor& outs) {
  int32_t width = kMlaHead.value_width;
  formats::for_each_variant([&](const FormatSpec& spec, const FormatVariant& variant) {
    const int32_t known = variant.layout.value_width;
    if (spec.role == CacheRole::kAttention && outs.rank == 4 && outs.shape[3] == known) width = known;
  });
  return width;
}

bool describe(Checker& check, const MergeAttentionArgs& args, MergeAttentionProblem& problem) {
  Axis parts{"parts", kMaxParts};
  Axis rows = Axis::rows();
  Axis heads = Axis::heads();
  Axis width = Axis::fixed("width", value_width_of(args.outs), "a result of attention");
  problem.outs = check.input("outs", args.outs, kFloats, {parts, rows, heads, width}).any_rows();
  problem.lses = check.input("lses", args.lses, DType::kFloat32, {parts, rows, heads}).cube<const float>();
  problem.parts = parts.size;
  problem.rows = rows.size;
  problem.heads = heads.size;
  problem.value_width = width.size;
  if (args.sinks.given()) problem.sinks = check.input("sinks", args.sinks, DType::kFloat32, {heads}).pointer<float>();
  problem.out = check.output("out", args.out, args.outs.dtype, {rows, heads, width}).any_rows();
  problem.lse = check.output("lse", args.lse, DType::kFloat32, {rows, heads}).matrix<float>();
  return problem.rows > 0;
}

constexpr Operation kMergeAttention("merge_attention", describe);

}  // namespace
}  // namespace ops

Status merge_attention(const MergeAttentionArgs& args, const Execution& execution) {
  return ops::kMergeAttention.run(args, execution);
}

}  // namespace sparsemla
