#include "backends/cuda/sm90/index_scores/index_scores.h"

#include "backends/cuda/sm90/index_scores/kernel.cuh"

namespace sparsemla::sm90 {
namespace {

// Both kernels take any batch and give the same bits. The wide one is faster when requests have many rows.
Status run(const gpu::ScoreJob& job, const Launch& launch) {
  const ScoringView& scoring = job.scoring;
  const bool few_rows = int64_t{scoring.rows} * scoring.heads <= int64_t{scoring.batch.requests} * scores::kNarrow;
#if X_SCORERS == 3 || defined(X_NARROW)
  return scores::launch_scores<scores::kNarrow>(job, launch);
#else
  return few_rows ? scores::launch_scores<scores::kNarrow>(job, launch)
                  : scores::launch_scores<scores::kWide>(job, launch);
#endif
}

}  // namespace

Status index_scores(const IndexScoresProblem& problem, const Launch& launch) {
  return run(gpu::ScoreJob::whole_matrix(problem), launch);
}

Status score_rows(const ScoringView& scoring, const gpu::ScoreTarget& target, const Launch& launch) {
  return run(gpu::ScoreJob::candidates_only(scoring, target), launch);
}

}  // namespace sparsemla::sm90
#ifdef X_TRACE
void read_trace(long long* t) { cudaMemcpyFromSymbol(t, sparsemla::sm90::scores::trace, 128); }
#endif
