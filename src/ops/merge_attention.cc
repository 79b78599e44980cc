#include <algorithm>

#include "formats/formats.h"
#include "ops/dispatch.h"
#include "sparsemla/attention.h"

namespace sparsemla {
namespace ops {
namespace {

bool is_key_head_width(int64_t width) {
  return std::ranges::find(kKeyHeadShapes, width, &HeadShape::value_width) != std::end(kKeyHeadShapes);
}

void check_width(Checker& check, int32_t width) {
  bool is_known = is_key_head_width(width);
  formats::for_each_variant([&](const FormatSpec& spec, const FormatVariant& variant) {
    is_known = is_known || (spec.role == CacheRole::kAttention && variant.layout.value_width == width);
  });
  if (is_known || !check.ok()) return;
  Alternatives widths;
  for (const HeadShape head : kKeyHeadShapes) {
    if (head.rope_width() == 0) widths.add(head.value_width);
  }
  widths.add(kMlaHead.value_width);
  check.require(false, "outs has width ", width, ", but a result of attention has width ", widths.text());
}

bool describe(Checker& check, const MergeAttentionArgs& args, MergeAttentionProblem& problem) {
  Axis parts{"parts", kMaxParts};
  Axis rows = Axis::rows();
  Axis heads = Axis::heads();
  if (args.outs.rank == 4 && is_key_head_width(args.outs.shape[3])) heads.most *= kMaxKeyHeads;
  Axis width{"width"};
  problem.outs = check.input("outs", args.outs, kFloats, {parts, rows, heads, width}).any_rows();
  check_width(check, width.size);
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
