// The score kernels treat a draft tree as a causal sequence, so the scores of the other branches' drafts are set to
// -inf afterwards.
#pragma once

#include "backends/cuda/index_scores/output.cuh"

namespace sparsemla::gpu::index_scores {

// By kThreads threads, for one row. It also recomputes the maxima, if any, of the blocks that hold those scores.
template <int kThreads>
__device__ __forceinline__ void hide_branches(const ScoringView& scoring, const Token& token, float* scores,
                                              float* maxima, uint32_t thread) {
  const Range columns = scoring.candidates(token);
  const int32_t first_branch = clamp_to(scoring.tree.first_branch(token.row(), token.position()), 0, columns.end);
  for (int32_t first = max(first_branch, columns.begin) & -kScoreBlock; first < columns.end; first += kThreads) {
    const int32_t column = first + thread;
    const bool visible = columns.contains(column) && scoring.on_own_branch(token, column);
    if (columns.contains(column) && !visible) scores[column] = -kInfinity;
    if (maxima == nullptr) continue;
    const float largest = max_over_lanes<1, kScoreBlock>(visible ? scores[column] : -kInfinity);
    if (column % kScoreBlock == 0 && column < columns.end) maxima[column / kScoreBlock] = largest;
  }
}

}  // namespace sparsemla::gpu::index_scores
