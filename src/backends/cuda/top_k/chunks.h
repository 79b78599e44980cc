// How select cuts its rows into chunks whose scores fit the workspace.
//
// The host knows only the page table's width, so it launches as many chunks as full rows would need. If that is more
// than one, a kernel first sizes them by the real lengths, and the launches that are left over find no rows.
//
// A decode step on sm90 packs its rows instead, which nearly always makes one chunk. One more launch is for the rest.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/index_scores/score_rows.h"
#include "backends/cuda/top_k/plan.h"

namespace sparsemla::gpu::top_k {

// The scoring kernel handles up to this many rows in one pass over the keys.
inline constexpr int32_t kRowsPerPass = 16;

// The targets of this many chunks at a time lie before the scores.
inline constexpr int32_t kMostPlannedChunks = 1024;
inline constexpr size_t kPlanBytes = kMostPlannedChunks * sizeof(ScoreTarget);

struct ChunkShape {
  Range rows;
  int32_t columns = 0;
};

SPARSEMLA_PORTABLE int32_t whole_passes(int32_t rows) {
  return rows < kRowsPerPass ? rows : rows / kRowsPerPass * kRowsPerPass;
}

// So many rows fit at any length.
SPARSEMLA_PORTABLE int32_t full_rows(const ScoringView& scoring, const ScoreSpace& space) {
  return whole_passes(space.floats / space.row_floats(max_of(scoring.cache.capacity(), 1)));
}

// The next chunk of the `rest` of the rows. `largest(value)` gives the largest `value(request)` of the batch, or 0.
template <class Largest>
SPARSEMLA_PORTABLE ChunkShape first_chunk(const ScoringView& scoring, const ScoreSpace& space, Range rest,
                                          int32_t most_rows, const Largest& largest) {
  const auto columns_among = [&](Range rows, const Request& request) {
    const bool present = !rows.intersect({request.first_row, request.first_row + request.new_tokens}).empty();
    return present ? space.columns_for(scoring, request) : 0;
  };
  // A request lets the chunk take as many rows as fit at its length, or all that come before it.
  const int32_t left_out = largest([&](const Request& request) {
    const int32_t columns = columns_among(rest, request);
    if (columns == 0) return 0;
    return rest.size() - max_of(space.floats / space.row_floats(columns), request.first_row - rest.begin);
  });
  const int32_t allowed = min_of(rest.size() - left_out, most_rows);
  const Range rows{rest.begin, allowed == rest.size() ? rest.end : rest.begin + whole_passes(allowed)};
  return {rows, largest([&](const Request& request) { return columns_among(rows, request); })};
}

// The launches for some rows.
struct ChunkSeries {
  Range rows;
  int32_t full_rows = 0;  // So many fit in a chunk at any length.
  int32_t resident_ctas = 0;

  SPARSEMLA_PORTABLE int32_t launches() const { return ceil_div(rows.size(), full_rows); }

  // A search needs a CTA for each row that it may get, and each wave of CTAs takes time even if it gets none. So only
  // the first two launches have many.
  SPARSEMLA_PORTABLE int32_t most_rows(int32_t launch) const {
    const int32_t usual = max_of(full_rows + full_rows / 2, resident_ctas);
    const int32_t share = launch < 2 ? round_up(ceil_div(rows.size(), launch + 1), kRowsPerPass) : 0;
    return min_of(max_of(share, usual), rows.size());
  }
};

// Writes a target for each launch of the series.
Status plan_chunks(const ScoringView& scoring, const ScoreSpace& space, const ChunkSeries& series,
                   const Launch& launch);

struct SelectPlan {
  ScoreSpace space;
  int32_t full_rows = 0;  // All rows, or else the chunks are planned on the device.
  size_t workspace_bytes = 0;
  Plan search;
  bool packed = false;
};

SelectPlan plan_select(const SelectProblem& problem, const Arch& arch, int device);

// All that the kernels that search a chunk need.
struct SelectParams {
  SelectProblem problem;
  ScoreChunk chunk;
  Divisor expansion;  // Output indices for each chosen column.
  Plan plan;
  bool columns_only = false;  // A row that has k results gets only their columns and its length.
  bool discards_scores = false;
};

namespace sm90 {
// Follows the two kernels of a packed chunk. If its rows did not fit, it selects for those that need scores.
Status select_overflow(const SelectParams& params, const Launch& launch);
}  // namespace sm90

}  // namespace sparsemla::gpu::top_k
