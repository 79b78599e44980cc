#include "backends/cpu/supports.h"

#include <algorithm>
#include <string>

#include "backends/cpu/simd/attention_tile.h"
#include "backends/cpu/simd/convert.h"
#include "backends/cpu/simd/index_tile.h"
#include "core/status_macros.h"
#include "formats/index_fp4.h"

namespace sparsemla::cpu {
namespace {

Status refusal(const std::string& reason) { return {StatusCode::kUnsupported, reason}; }

Status decodes(const Layout& layout) {
  for (const Segment& segment : {layout.quantized, layout.plain}) {
    const bool e2m1 = segment.dtype == DType::kFloat4E2M1 && segment == layout.quantized &&
                      layout.scales.group_channels % kE2m1Step == 0;
    if (segment.channels > 0 && !widens(segment.dtype) && !e2m1) {
      return refusal(std::string("it cannot decode elements of type ") + segment.type_name());
    }
  }
  return {};
}

Status scores(const Layout& layout) {
  const bool e4m3 = layout.quantized.dtype == DType::kFloat8E4M3 && layout.groups() == 1 && layout.plain.channels == 0;
  const bool bf16 = layout.plain == Segment{DType::kBFloat16, layout.width(), 0};
  if (!e4m3 && !bf16 && layout != formats::kIndexFp4Layout) {
    return refusal("it scores only bf16 keys, index_fp4 keys, and e4m3 keys that have one scale each");
  }
  if (layout.width() % IndexTile::kWidthStep != 0) {
    return refusal("index keys have width " + std::to_string(layout.width()) + ", but it needs a multiple of " +
                   std::to_string(IndexTile::kWidthStep));
  }
  return {};
}

static_assert(std::ranges::all_of(kKeyHeadShapes,
                                  [](HeadShape head) {
                                    return head.key_width + head.value_width <= kTileKeyWidth &&
                                           head.value_width % kValueWidthStep == 0;
                                  }),
              "a row of the tile holds a key and its value");

}  // namespace

Status supports(const GatherProblem& problem) { return decodes(problem.cache.layout); }
Status supports(const IndexScoresProblem& problem) { return scores(problem.scoring.cache.layout); }
Status supports(const SelectProblem& problem) { return scores(problem.scoring.cache.layout); }

Status supports(const GroupedAttentionProblem& problem) {
  const HeadShape head = problem.head_shape();
  const bool fits = head.key_width <= kTileKeyWidth && head.value_width == kTileValueWidth;
  if (!fits && !problem.grouped_keys.heads.given()) {
    return refusal("keys have width " + std::to_string(head.key_width) + " and values " +
                   std::to_string(head.value_width) + ", but it needs keys of at most " +
                   std::to_string(kTileKeyWidth) + " and values of " + std::to_string(kTileValueWidth));
  }
  SPARSEMLA_TRY(decodes(problem.keys.cache.layout));
  return decodes(problem.extra.cache.layout);
}

}  // namespace sparsemla::cpu
