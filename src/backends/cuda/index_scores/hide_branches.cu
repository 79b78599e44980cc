// The score kernels treat a draft tree as a causal sequence. This kernel then sets the scores of the other branches'
// drafts to -inf, and recomputes the maxima of the blocks that hold them. One CTA works on each row.
#include "backends/cuda/index_scores/output.cuh"
#include "backends/cuda/index_scores/target.cuh"

namespace sparsemla::gpu::index_scores {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) hide_branches_kernel(const __grid_constant__ ScoreJob job) {
  const ScoringView& scoring = job.scoring;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const ScoreTarget target = load_target(job.chunk);
  if (blockIdx.x >= target.rows.size()) return;
  const Token token = guess_token(scoring.batch, target.rows.begin + blockIdx.x, scoring.rows);
  const Range columns = scoring.candidates(token);
  if (columns.size() <= job.chunk.most_unscored) return;
  float* scores = target.scores.row(blockIdx.x);
  const int32_t first_branch = clamp_to(scoring.tree.first_branch(token.row(), token.position()), 0, columns.end);
  for (int32_t first = max(first_branch, columns.begin) & -kScoreBlock; first < columns.end; first += kThreads) {
    const int32_t column = first + threadIdx.x;
    const bool visible = columns.contains(column) && scoring.on_own_branch(token, column);
    if (columns.contains(column) && !visible) scores[column] = -kInfinity;
    if (!job.needs_maxima(target, token.request)) continue;
    const float largest = max_over_lanes<1, kScoreBlock>(visible ? scores[column] : -kInfinity);
    if (column % kScoreBlock == 0 && column < columns.end)
      target.maxima.row(blockIdx.x)[column / kScoreBlock] = largest;
  }
}

}  // namespace

Status hide_other_branches(const ScoreJob& job, const Launch& launch) {
  if (!job.scoring.tree.given()) return {};
  return launch_kernel<hide_branches_kernel>(launch, {dim3(job.chunk.target.rows.size()), kThreads}, job);
}

}  // namespace sparsemla::gpu::index_scores
