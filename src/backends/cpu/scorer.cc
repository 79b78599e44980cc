#include "backends/cpu/scorer.h"

#include <algorithm>
#include <memory>
#include <span>
#include <utility>

#include "backends/cpu/prefetch.h"
#include "backends/cpu/threads.h"

namespace sparsemla::cpu {
namespace {

using Rows = std::span<const Scorer::Row>;

constexpr int32_t kMaxWave = 128;
constexpr size_t kWaveBytes = size_t{24} << 20;

// A task scores this many columns for this many tokens. Rows of one request share the decoding of their keys.
constexpr int32_t kTaskColumns = 16 * IndexTile::kKeys;
constexpr int32_t kTaskRows = 8;

// Where a tile's keys are.
struct TileEntries {
  const uint8_t* keys[IndexTile::kKeys];
  const uint8_t* exponents[IndexTile::kKeys];  // Of FP4 keys, which get their `scales` when they are decoded.
  float scales[IndexTile::kKeys];
  int32_t columns[IndexTile::kKeys];
  int count = 0;
};

Range hull_of(Rows rows) {
  Range hull;
  for (const Scorer::Row& row : rows) hull = hull.hull(row.candidates.range());
  return hull;
}

// Scores some columns for some rows.
class ScoreTask {
 public:
  ScoreTask(const ScoringView& scoring, const ScoringOptions& options) : scoring_(scoring), options_(options) {}

  void run(Rows rows, Range columns) const {
    while (!rows.empty()) {
      size_t run = 1;
      while (run < rows.size() && read_same_keys(rows[0], rows[run])) ++run;
      score_together(rows.first(run), columns);
      rows = rows.subspan(run);
    }
  }

 private:
  bool has_fp4_keys() const { return scoring_.cache.layout.quantized.dtype == DType::kFloat4E2M1; }

  bool read_same_keys(const Scorer::Row& a, const Scorer::Row& b) const {
    if (options_.within.given()) return a.index == b.index && options_.within.ids.inner_stride == 0;
    return a.candidates.token().request.index == b.candidates.token().request.index;
  }

  void score_together(Rows rows, Range columns) const {
    for (const Scorer::Row& row : rows) {
      const Range own = row.candidates.range().intersect(columns);
      if (!own.empty()) std::fill_n(row.scores + own.begin, own.size(), -kInfinity);
    }
    columns = columns.intersect(hull_of(rows));
    // One tile's keys arrive from memory while the tile before it is scored.
    TileEntries entries[2];
    take_entries(rows.front().candidates, columns, entries[0]);
    for (int turn = 0; entries[turn].count > 0; turn ^= 1) {
      take_entries(rows.front().candidates, columns, entries[turn ^ 1]);
      score_entries(entries[turn], rows);
    }
  }

  // Takes the next keys off the front of `columns`, passing over holes and unlisted blocks, and starts to load them.
  void take_entries(const reference::CandidateColumns& candidates, Range& columns, TileEntries& entries) const {
    const CacheView& cache = scoring_.cache;
    const int32_t bytes = cache.layout.quantized.bytes() + cache.layout.plain.bytes();
    const bool fp4 = has_fp4_keys();
    int count = 0;
    while (count < IndexTile::kKeys) {
      const Range listed = options_.within.given() ? candidates.first_run(columns) : columns;
      if (listed.empty()) break;
      Entry entry = cache.logical_entry(candidates.token().request.index, listed.begin);
      int32_t run = std::min(cache.page_size.value() - entry.row, listed.size());
      if (entry.valid()) {
        run = std::min(run, IndexTile::kKeys - count);
        for (int32_t column = listed.begin; column < listed.begin + run; ++column, ++entry.row, ++count) {
          entries.keys[count] = reinterpret_cast<const uint8_t*>(cache.row(entry) + cache.layout.quantized.offset);
          if (fp4) {
            entries.exponents[count] = reinterpret_cast<const uint8_t*>(cache.row_scales(entry));
            prefetch(entries.exponents[count], cache.layout.scales.bytes);
          } else {
            entries.scales[count] = cache.group_scale(entry, 0);
          }
          entries.columns[count] = column;
          prefetch(entries.keys[count], bytes);
        }
      }
      columns.begin = listed.begin + run;
    }
    entries.count = count;
  }

  void score_entries(TileEntries& entries, Rows rows) const {
    IndexTile tile;
    if (has_fp4_keys()) {
      decode_fp4_keys(entries.keys, entries.exponents, entries.count, tile, entries.scales);
    } else {
      decode_index_keys(entries.keys, entries.count, scoring_.cache.layout, tile);
    }
    const Range columns{entries.columns[0], entries.columns[entries.count - 1] + 1};
    IndexProducts products;
    int32_t multiplied = -1;  // A token's groups share its products.
    for (const Scorer::Row& row : rows) {
      const Token& token = row.candidates.token();
      const Range own = row.candidates.range();
      if (own.intersect(columns).empty()) continue;
      if (std::exchange(multiplied, row.index) != row.index) multiply_index_tile(tile, row.query, products);
      float sums[IndexTile::kKeys];
      sum_index_products(products, row.query, options_.heads_of(row.group, scoring_.heads), options_.relu, sums);
      if (scoring_.overruns(token.request)) std::fill_n(sums, entries.count, kNaN);
      for (int key = 0; key < entries.count; ++key) {
        const int32_t column = entries.columns[key];
        if (own.contains(column) && scoring_.on_own_branch(token, column))
          row.scores[column] = entries.scales[key] * sums[key];
      }
    }
  }

  const ScoringView& scoring_;
  const ScoringOptions& options_;
};

// Where few columns are listed, a task spans more of them, so that its tiles still fill.
int32_t task_columns(const BlocksView& within, int32_t columns) {
  constexpr int64_t kMostWidening = 256;
  if (!within.given()) return kTaskColumns;
  const int64_t listed = std::max<int64_t>(int64_t{within.count} * within.size.value(), 1);
  return kTaskColumns * static_cast<int32_t>(std::clamp<int64_t>(columns / listed, 1, kMostWidening));
}

}  // namespace

Scorer::Scorer(const ScoringView& scoring, const ScoringOptions& options, Arena& arena, size_t row_bytes)
    : scoring_(scoring),
      options_(options),
      wave_rows_(fitting(std::min(scoring.rows * options.groups, kMaxWave),
                         row_bytes + reference::CandidateColumns::bytes_for(scoring, options), kWaveBytes)),
      rows_(arena.take<Row>(wave_rows_)),
      words_(arena.take<float>(wave_rows_, int64_t{pad_heads(scoring.heads)} * scoring.cache.layout.width())),
      weights_(arena.take<float>(wave_rows_, pad_heads(scoring.heads))),
      marks_(arena.take<std::byte>(wave_rows_,
                                   static_cast<int64_t>(reference::CandidateColumns::bytes_for(scoring, options)))) {}

// Of a token's rows in the wave, the first packs the query for all.
void Scorer::prepare(int32_t index, int32_t group, int64_t place, float* scores) const {
  const int64_t packer = std::max<int64_t>(place - group, 0);
  const PackedIndexQuery query{{words_.row(packer), scoring_.heads, index_depth(scoring_.cache.layout)},
                               weights_.row(packer)};
  const Row& row = *std::construct_at(
      rows_ + place, Row{index, group, {scoring_, options_, index, group, marks_.row(place)}, query, scores});
  if (place != packer || row.candidates.range().empty()) return;
  const float* weights = scoring_.weights.data != nullptr ? scoring_.weights.row(index) : nullptr;
  pack_index_query(scoring_.q.row(index, 0), scoring_.q.inner_stride, scoring_.cache.layout, weights, query);
}

void Scorer::score(Rows rows) const {
  const Range hull = hull_of(rows);
  const auto count = static_cast<int32_t>(rows.size());
  const int32_t columns = task_columns(options_.within, hull.size());
  const int32_t spans = ceil_div(hull.size(), columns);
  const int32_t task_rows = kTaskRows * options_.groups;
  parallel_for(int64_t{spans} * ceil_div(count, task_rows), [&](int64_t task) {
    const auto first_row = static_cast<int32_t>(task / spans * task_rows);
    const auto first_column = static_cast<int32_t>(hull.begin + task % spans * columns);
    ScoreTask(scoring_, options_)
        .run(rows.subspan(first_row, std::min(task_rows, count - first_row)), {first_column, first_column + columns});
  });
}

}  // namespace sparsemla::cpu
