#include "backends/cuda/attention/low_latency/plan.h"

namespace sparsemla::gpu::sm90::low_latency {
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
  const auto most_splits = [&](int q_rows) {
    return sm_count / (int64_t{problem.rows} * ceil_div(problem.heads, q_rows));
  };
  // Narrower CTAs finish sooner but read each row more often, which pays while they have one tile each.
  const bool narrow = problem.heads <= kFewestQRows || most_splits(kFewestQRows) * kTileKeys >= places;
  const int q_rows = narrow ? kFewestQRows : kMostQRows;
  if (most_splits(q_rows) == 0) return {};
  const int64_t split_keys = max_of<int64_t>(round_up(ceil_div(places, most_splits(q_rows)), kHalfTileKeys), kTileKeys);
  // The general kernel writes a row that is not cut without a combine.
  if (split_keys > int64_t{kMostTiles} * kTileKeys || split_keys >= places) return {};
  return Plan{q_rows, static_cast<int32_t>(split_keys), static_cast<int32_t>(ceil_div(places, split_keys))};
}

}  // namespace sparsemla::gpu::sm90::low_latency
