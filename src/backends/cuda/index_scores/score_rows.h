// The scoring step of select: one kernel launch that scores a range of rows. It needs no workspace of its own.
#pragma once

#include <cstdint>

#include "backends/backend.h"

namespace sparsemla::gpu {

// Block `b` of a row is its columns [16 b, 16 b + 16).
inline constexpr int kScoreBlock = 16;

// Each block of columns that holds a candidate of its row is written whole, with -inf for missing pages and for the
// columns that are no candidates. Other blocks are left alone or set to -inf. A score has the bits that index_scores
// gives it.
struct ScoreTarget {
  Range rows;                // Not empty. Row `rows.begin` of the batch goes to row 0 of both matrices.
  Matrix<float> scores;      // A row has room for the capacity, rounded up to whole blocks.
  Matrix<float> maxima;      // Optional: each block's largest score that is not NaN, or -inf. A zero has either sign.
  bool holds_in_l2 = false;  // A hint for a target with maxima: the next kernel will discard both matrices from L2.
};

namespace index_scores {
struct ScoreJob;
// What a GPU generation supplies: the launch of its score kernel.
using LaunchScores = Status (*)(const ScoreJob&, const Launch&);
}  // namespace index_scores

// The kernel uses PDL: it waits for the previous kernel before it writes memory, and lets the next one start early.
struct ScoreRows {
  index_scores::LaunchScores launch_scores;

  Status operator()(const ScoringView& scoring, const ScoreTarget& target, const Launch& launch) const;
};

}  // namespace sparsemla::gpu
