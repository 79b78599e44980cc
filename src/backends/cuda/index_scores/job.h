// One launch of a scoring kernel, for either public operation.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/score_rows.h"
#include "backends/problems/indexer.h"

namespace sparsemla::gpu::index_scores {

struct ScoreJob {
  ScoringView scoring;
  ScoreChunk chunk;
  bool fills_rest = false;  // Whether the columns that are no candidates must be set to -inf too.

  SPARSEMLA_PORTABLE bool needs_maxima(const ScoreTarget& target, const Request& request) const {
    return target.maxima.data != nullptr && scoring.kpool.quotient(request.length()) > chunk.most_without_maxima;
  }
};

// Runs after a score kernel, which ignores draft trees. It launches nothing if the job has no tree.
Status hide_other_branches(const ScoreJob& job, const Launch& launch);

namespace sm80 {
Status launch_scores(const ScoreJob& job, const Launch& launch);
}

namespace sm90 {
Status launch_scores(const ScoreJob& job, const Launch& launch);
}

}  // namespace sparsemla::gpu::index_scores
