#include "backends/cuda/attention/low_latency/plan.h"

namespace sparsemla::gpu::sm90::short_parts {
namespace {

bool can_run(const AttentionProblem& problem) {
  const Layout& layout = problem.keys.cache.layout;
  return problem.splits == 0 && !problem.batch_invariant && problem.is_plainly_sparse() && has_kernel(layout) &&
         (!problem.extra.given || problem.extra.cache.layout == layout);
}

}  // namespace

std::optional<Plan> plan_for(const AttentionProblem& problem, int sm_count) {
  if (!can_run(problem)) return {};
  const int64_t places = int64_t{problem.keys.columns} + problem.extra.columns;
  const auto most_parts = [&](int lines) {
    return sm_count / (int64_t{problem.rows} * ceil_div(problem.heads, lines));
  };
  // Narrower blocks finish sooner but read each row more often, which pays while they have one tile each.
  const bool narrow = problem.heads <= kFewestLines || most_parts(kFewestLines) * kTileKeys >= places;
  const int lines = narrow ? kFewestLines : kMostLines;
  if (most_parts(lines) == 0) return {};
  const int64_t part_keys = max_of<int64_t>(round_up(ceil_div(places, most_parts(lines)), kHalfTileKeys), kTileKeys);
  // The general kernel writes a row that is not cut without a merge.
  if (part_keys > int64_t{kMostTiles} * kTileKeys || part_keys >= places) return {};
  return Plan{lines, static_cast<int32_t>(part_keys), static_cast<int32_t>(ceil_div(places, part_keys))};
}

}  // namespace sparsemla::gpu::sm90::short_parts
