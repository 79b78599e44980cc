// Hides the other branches of a draft tree from a chunk of rows, with one CTA for each.
#include "backends/cuda/index_scores/hide_branches.cuh"
#include "backends/cuda/index_scores/target.cuh"

namespace sparsemla::gpu::index_scores {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) hide_branches_kernel(const __grid_constant__ ScoreJob job) {
  const ScoringView& scoring = job.scoring;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const ScoreSpace& space = job.chunk.space;
  ScoreTarget target = load_target(job.chunk);
  const Range rows = target.rows;
  if (blockIdx.x >= rows.size()) return;
  const int32_t row = rows.begin + blockIdx.x;
  const Token token = guess_token(scoring.batch, row, scoring.rows);
  if (scoring.candidates(token).size() <= space.most_unscored) return;
  if (job.chunk.packed) {
    const auto [all, before] = packed_floats_by_cta<kThreads>(scoring, space, rows, {rows.begin, row});
    if (all > space.floats) return;
    target = space.packed_target(target.scores.data, scoring, token.request, {row, row + 1}, before);
  }
  const int32_t in_target = row - target.rows.begin;
  hide_branches<kThreads>(scoring, token, target.scores.row(in_target),
                          job.needs_maxima(target, token.request) ? target.maxima.row(in_target) : nullptr,
                          threadIdx.x);
}

}  // namespace

Status hide_other_branches(const ScoreJob& job, const Launch& launch) {
  if (!job.scoring.tree.given()) return {};
  return launch_kernel<hide_branches_kernel>(launch, {dim3(job.chunk.target.rows.size()), kThreads}, job);
}

}  // namespace sparsemla::gpu::index_scores
