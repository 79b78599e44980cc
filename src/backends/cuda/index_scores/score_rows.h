// The scoring step of select: one kernel launch that scores a chunk of rows. It needs no workspace of its own.
#pragma once

#include <cstdint>

#include "backends/backend.h"

namespace sparsemla::gpu {

// Block `b` of a row is its columns [16 b, 16 b + 16).
inline constexpr int kScoreBlock = 16;

// Each block of columns that holds a candidate of its row is written whole, with -inf for missing pages and for the
// columns that are no candidates. Other blocks are left alone or set to -inf. A score has the bits that index_scores
// gives it.
struct alignas(16) ScoreTarget {
  Range rows;            // Row `rows.begin` of the batch goes to row 0 of both matrices.
  Matrix<float> scores;  // A row has room for `columns`.
  Matrix<float> maxima;  // Optional: each block's largest score that is not NaN, or -inf. A zero has either sign.
  uint32_t columns = 0;
};

struct ScoreChunk {
  ScoreTarget target;  // If it is planned, only the number of rows counts, as the most that it can have.
  const ScoreTarget* planned = nullptr;  // The target in device memory, where it may have no rows.
  bool follows_plan = false;             // Whether the kernel just before writes it.

  // A row with no more candidates than these need not get scores, or maxima.
  int32_t most_unscored = 0;
  int32_t most_without_maxima = 0;

  bool holds_in_l2 = false;  // A hint for rows with maxima: the next kernel will discard both matrices from L2.
};

namespace index_scores {
struct ScoreJob;
// What a GPU generation supplies: the launch of its score kernel.
using LaunchScores = Status (*)(const ScoreJob&, const Launch&);
}  // namespace index_scores

// The kernel uses PDL: it waits for the previous kernel before it writes memory, and lets the next one start early.
struct ScoreRows {
  index_scores::LaunchScores launch_scores;

  Status operator()(const ScoringView& scoring, const ScoreChunk& chunk, const Launch& launch) const;
};

}  // namespace sparsemla::gpu
