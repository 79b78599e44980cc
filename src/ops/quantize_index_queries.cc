#include <algorithm>
#include <cmath>

#include "formats/index_fp8.h"
#include "formats/index_plain.h"
#include "ops/cache_checks.h"
#include "ops/dispatch.h"
#include "ops/norm_rope_checks.h"
#include "sparsemla/indexer.h"

namespace sparsemla {
namespace ops {
namespace {

void check_width(Checker& check, int32_t width) {
  const auto fits = [width](const FormatVariant& variant) { return variant.layout.width() == width; };
  if (std::ranges::any_of(formats::kIndexFp8.variants, fits) || width == formats::kWidestIndexKey) return;
  Alternatives widths;
  widths.add(formats::kWidestIndexKey);
  for (const FormatVariant& variant : formats::kIndexFp8.variants) widths.add(variant.layout.width());
  check.require(false, "q has width ", width, ", but index keys have width ", widths.text());
}

bool describe(Checker& check, const QuantizeIndexQueriesArgs& args, QuantizeQueriesProblem& problem) {
  Axis rows = Axis::rows();
  Axis heads = Axis::heads();
  Axis width{"width"};
  const int alignment = args.norm.given() || args.rotation.given() ? kVectorAlignment : 1;
  problem.q = check.input("q", args.q, kFloats, {rows, heads, width}, alignment).any_rows();
  check_width(check, width.size);
  problem.weights = check.input("weights", args.weights, kFloats, {rows, heads}).any_rows();
  problem.rows = rows.size;
  problem.heads = heads.size;
  problem.width = width.size;
  problem.norm_rope = check_norm_rope(check, args.norm, args.rotation, args.batch, rows, width.size);
  problem.batch = check_batch_of_rotation(check, args.batch, problem.norm_rope.rotation);
  check.require(std::isfinite(args.weight_scale), "weight_scale is ", args.weight_scale, ", but must be finite");
  problem.weight_scale = args.weight_scale;
  check_scale_rule(check, args.scale_rule);
  problem.scale_rule = args.scale_rule;
  problem.hadamard = args.hadamard;
  problem.out_q = check.output("out_q", args.out_q, DType::kFloat8E4M3, {rows, heads, width}).cube<uint8_t>();
  problem.out_weights = check.output("out_weights", args.out_weights, DType::kFloat32, {rows, heads}).matrix<float>();
  return problem.rows > 0;
}

constexpr Operation kQuantize("quantize_index_queries", describe);

}  // namespace
}  // namespace ops

Status quantize_index_queries(const QuantizeIndexQueriesArgs& args, const Execution& execution) {
  return ops::kQuantize.run(args, execution);
}

}  // namespace sparsemla
