#include "backends/cpu/scorer.h"

#include <algorithm>
#include <span>

#include "backends/cpu/prefetch.h"
#include "backends/cpu/threads.h"

namespace sparsemla::cpu {
namespace {

using Rows = std::span<const Scorer::Row>;

// A task scores this many columns for this many rows. Rows of one request share the decoding of their keys.
constexpr int32_t kTaskColumns = 16 * IndexTile::kKeys;
constexpr int32_t kTaskRows = 8;

// Where a tile's keys are.
struct TileEntries {
  const uint8_t* keys[IndexTile::kKeys];
  float scales[IndexTile::kKeys];
  int32_t columns[IndexTile::kKeys];
  int count = 0;
};

Range hull_of(Rows rows) {
  Range hull;
  for (const Scorer::Row& row : rows) hull = hull.hull(row.candidates);
  return hull;
}

// Takes the next keys off the front of `columns`, passing over holes, and starts to load them.
void take_entries(const CacheView& cache, int32_t request, Range& columns, TileEntries& entries) {
  const Segment& stored = cache.layout.quantized;
  int count = 0;
  while (!columns.empty() && count < IndexTile::kKeys) {
    Entry entry = cache.logical_entry(request, columns.begin);
    int32_t run = std::min(cache.page_size.value() - entry.row, columns.size());
    if (entry.valid()) {
      run = std::min(run, IndexTile::kKeys - count);
      for (int32_t column = columns.begin; column < columns.begin + run; ++column, ++entry.row, ++count) {
        entries.keys[count] = reinterpret_cast<const uint8_t*>(cache.row(entry) + stored.offset);
        entries.scales[count] = cache.group_scale(entry, 0);
        entries.columns[count] = column;
        prefetch(entries.keys[count], stored.channels);
      }
    }
    columns.begin += run;
  }
  entries.count = count;
}

void score_entries(const ScoringView& scoring, const TileEntries& entries, Rows rows) {
  IndexTile tile;
  decode_index_keys(entries.keys, entries.count, scoring.cache.layout.width(), tile);
  const Range columns{entries.columns[0], entries.columns[entries.count - 1] + 1};
  for (const Scorer::Row& row : rows) {
    if (row.candidates.intersect(columns).empty()) continue;
    float sums[IndexTile::kKeys];
    score_index_tile(tile, row.query, sums);
    if (scoring.overruns(row.token.request)) std::fill_n(sums, entries.count, kNaN);
    for (int key = 0; key < entries.count; ++key) {
      const int32_t column = entries.columns[key];
      if (!row.candidates.contains(column) || !scoring.on_own_branch(row.token, column)) continue;
      row.scores[column] = entries.scales[key] * sums[key];
    }
  }
}

// `rows` belong to one request.
void score_request(const ScoringView& scoring, Rows rows, Range columns) {
  const CacheView& cache = scoring.cache;
  for (const Scorer::Row& row : rows) {
    const Range own = row.candidates.intersect(columns);
    if (!own.empty()) std::fill_n(row.scores + own.begin, own.size(), -kInfinity);
  }
  const int32_t request = rows.front().token.request.index;
  columns = columns.intersect(hull_of(rows));
  // One tile's keys arrive from memory while the tile before it is scored.
  TileEntries entries[2];
  take_entries(cache, request, columns, entries[0]);
  for (int turn = 0; entries[turn].count > 0; turn ^= 1) {
    take_entries(cache, request, columns, entries[turn ^ 1]);
    score_entries(scoring, entries[turn], rows);
  }
}

void score_rows(const ScoringView& scoring, Rows rows, Range columns) {
  while (!rows.empty()) {
    size_t run = 1;
    while (run < rows.size() && rows[run].token.request.index == rows[0].token.request.index) ++run;
    score_request(scoring, rows.first(run), columns);
    rows = rows.subspan(run);
  }
}

}  // namespace

Scorer::Scorer(const ScoringView& scoring, Arena& arena, int32_t wave_rows)
    : scoring_(scoring),
      wave_rows_(wave_rows),
      rows_(arena.take<Row>(wave_rows)),
      words_(arena.take<float>(wave_rows, int64_t{pad_heads(scoring.heads)} * kMaxIndexWidth)),
      weights_(arena.take<float>(wave_rows, pad_heads(scoring.heads))) {}

void Scorer::prepare(int64_t row, int64_t place, float* scores) const {
  const Token token = scoring_.batch.token(static_cast<int32_t>(row));
  rows_[place] = {
      token, scoring_.candidates(token), {{words_.row(place), scoring_.heads}, weights_.row(place)}, scores};
  if (rows_[place].candidates.empty()) return;
  pack_index_query(scoring_.q.row(row, 0), scoring_.q.inner_stride, scoring_.cache.layout.width(),
                   scoring_.weights.row(row), rows_[place].query);
}

void Scorer::score(int32_t count) const {
  const Rows rows(rows_, count);
  const Range hull = hull_of(rows);
  const int32_t spans = ceil_div(hull.size(), kTaskColumns);
  parallel_for(int64_t{spans} * ceil_div(count, kTaskRows), [&](int64_t task) {
    const auto first_row = static_cast<int32_t>(task / spans * kTaskRows);
    const auto first_column = static_cast<int32_t>(hull.begin + task % spans * kTaskColumns);
    score_rows(scoring_, rows.subspan(first_row, std::min(kTaskRows, count - first_row)),
               {first_column, first_column + kTaskColumns});
  });
}

}  // namespace sparsemla::cpu
