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

// Rows of scores are padded to L2 lines of 128 bytes.
inline constexpr int kLineFloats = 32;

// The room for one chunk. Packed rows lie end to end, each as long as its request and followed by its maxima.
struct ScoreSpace {
  int32_t floats = 0;

  // A row with no more candidates than these need not get scores, or maxima.
  int32_t most_unscored = 0;
  int32_t most_without_maxima = INT32_MAX;

  SPARSEMLA_PORTABLE static int32_t score_floats(int32_t columns) { return round_up(columns, kLineFloats); }

  SPARSEMLA_PORTABLE int32_t maxima_floats(int32_t columns) const {
    return columns > most_without_maxima ? round_up(ceil_div(columns, kScoreBlock), kLineFloats) : 0;
  }

  SPARSEMLA_PORTABLE int32_t row_floats(int32_t columns) const {
    return score_floats(columns) + maxima_floats(columns);
  }

  // Every row has room for the `columns`, and all maxima follow all scores.
  SPARSEMLA_PORTABLE ScoreTarget target(float* data, Range rows, int32_t columns) const {
    ScoreTarget target{rows, {data, score_floats(columns)}, {}, static_cast<uint32_t>(score_floats(columns))};
    if (maxima_floats(columns) > 0) target.maxima = {target.scores.row(rows.size()), maxima_floats(columns)};
    return target;
  }

  // The columns that a request's rows need.
  SPARSEMLA_PORTABLE int32_t columns_for(const ScoringView& scoring, const Request& request) const {
    const int32_t entries = min_of(scoring.kpool.quotient(max_of(request.length(), 0)), scoring.cache.capacity());
    return entries > most_unscored ? entries : 0;
  }

  // The floats that a request's part of these rows takes.
  SPARSEMLA_PORTABLE int64_t floats_for(const ScoringView& scoring, const Request& request, Range rows) const {
    const Range own = rows.intersect({request.first_row, request.first_row + request.new_tokens});
    return int64_t{own.size()} * row_floats(columns_for(scoring, request));
  }

  // For some rows of a request, which fit, and which follow `before` floats of the chunk's. Those leave too little room
  // only if the requests' rows overlap.
  SPARSEMLA_PORTABLE ScoreTarget packed_target(float* data, const ScoringView& scoring, const Request& request,
                                               Range rows, int32_t before) const {
    const int32_t columns = columns_for(scoring, request);
    const int32_t stride = row_floats(columns);
    float* first = data + clamp_to<int64_t>(floats - int64_t{rows.size()} * stride, 0, before);
    float* maxima = maxima_floats(columns) > 0 ? first + score_floats(columns) : nullptr;
    return {rows, {first, stride}, {maxima, stride}, static_cast<uint32_t>(score_floats(columns))};
  }
};

// If packed rows turn out not to fit, none is scored, and this many words at the start of their space are set to zero.
inline constexpr int kClearedWords = 32;

struct ScoreChunk {
  ScoreTarget target;  // If it is planned, only the number of rows counts, as the most that it can have.
  const ScoreTarget* planned = nullptr;  // The target in device memory, where it may have no rows.
  bool follows_plan = false;             // Whether the kernel just before writes it.
  bool packed = false;                   // Only on sm90. Of the target, only the rows and `scores.data` then count.
  ScoreSpace space;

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
