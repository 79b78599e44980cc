// Each row's keys are cut into parts, threads take parts, and the parts are merged in order. The cuts never depend on
// the number of threads. Rows go in waves, so that the parts' results fit in a small workspace.
#include <algorithm>
#include <cmath>

#include "backends/cpu/arena.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/key_list.h"
#include "backends/cpu/prefetch.h"
#include "backends/cpu/simd/attention_tile.h"
#include "backends/cpu/simd/convert.h"
#include "backends/cpu/supports.h"
#include "backends/cpu/threads.h"
#include "backends/interruption.h"
#include "backends/reference/kernels.h"

namespace sparsemla::cpu {
namespace {

constexpr int32_t kTileKeys = AttentionTile::kKeys;
constexpr int32_t kWaveParts = 128;

// How finely rows are cut.
class PartRule {
 public:
  explicit PartRule(const AttentionProblem& problem)
      : most_(problem.splits > 0 ? problem.splits : kMostParts), least_keys_(least_keys(problem)) {}

  int32_t part_keys(int32_t keys) const { return std::clamp(ceil_div(keys, most_), least_keys_, kMostPartKeys); }

  // Enough for any number of keys up to `keys`.
  int32_t parts(int32_t keys) const {
    return std::max(std::clamp(ceil_div(keys, least_keys_), 1, most_), ceil_div(keys, kMostPartKeys));
  }

 private:
  static constexpr int32_t kMostParts = 64;
  // The rounding errors of an f32 sum grow with its length, so even forced splits are cut further here.
  static constexpr int32_t kMostPartKeys = 1 << 18;

  // Small parts spread one row over many cores, and large ones spare many rows the merging.
  static int32_t least_keys(const AttentionProblem& problem) {
    if (problem.splits > 0) return 1;
    return kTileKeys * (problem.batch_invariant ? 4 : 2 * std::min(problem.rows, 32));
  }

  int32_t most_;
  int32_t least_keys_;
};

struct WaveRow {
  KeyList keys;
  Range parts;
};

struct Part {
  int32_t wave_row;
  Range places;
};

class Attention {
 public:
  Attention(const AttentionProblem& problem, Arena& arena)
      : problem_(problem),
        rule_(problem),
        padded_heads_(pad_heads(problem.heads)),
        part_count_(wave_parts(problem, rule_)),
        row_count_(std::min(problem.rows, kWaveParts)),
        workers_(scratch_workers(part_count_, sizeof(AttentionTile))),
        rows_(arena.take<WaveRow>(row_count_)),
        parts_(arena.take<Part>(part_count_)),
        queries_(arena.take<float>(row_count_, padded_heads_ * problem.width)),
        partials_(arena.take<float>(part_count_, padded_heads_ * (2 + kTileValueWidth))),
        tiles_(arena.take<AttentionTile>(workers_)) {}

  void run() const {
    const int32_t groups = ceil_div(problem_.heads, kMergeHeads);
    for (int32_t first = 0, rows = 0; first < problem_.rows; first += rows) {
      rows = plan_wave(first);
      parallel_for(rows, [&](int64_t row) { prepare_row(static_cast<int32_t>(row)); });
      parallel_for(rows_[rows - 1].parts.end, workers_,
                   [&](int64_t part, int worker) { attend(part, tiles_[worker]); });
      parallel_for(int64_t{rows} * groups, [&](int64_t task) {
        const auto head = static_cast<int32_t>(task % groups * kMergeHeads);
        merge(rows_[task / groups], {head, std::min(head + kMergeHeads, problem_.heads)});
      });
    }
  }

 private:
  static constexpr int32_t kMergeHeads = 8;

  static int32_t wave_parts(const AttentionProblem& problem, const PartRule& rule) {
    const int32_t row_parts = rule.parts(KeyList::most_places(problem));
    return std::clamp(row_parts * std::min(problem.rows, kWaveParts), row_parts, std::max(row_parts, kWaveParts));
  }

  QueryPanels queries_of(int32_t wave_row) const { return {queries_.row(wave_row), problem_.heads, problem_.width}; }

  PartialAttention partial_of(int64_t part) const {
    float* memory = partials_.row(part);
    return {memory, memory + padded_heads_, memory + 2 * padded_heads_};
  }

  // Takes rows from `first` on while their parts fit, and returns how many.
  int32_t plan_wave(int32_t first) const {
    int32_t rows = 0;
    for (int32_t used = 0; rows < std::min(row_count_, problem_.rows - first); ++rows) {
      const KeyList keys(problem_, first + rows);
      const Range parts{used, used + rule_.parts(keys.places().size())};
      if (parts.end > part_count_) break;
      rows_[rows] = {keys, parts};
      used = parts.end;
    }
    return rows;
  }

  void prepare_row(int32_t wave_row) const {
    const KeyList& keys = rows_[wave_row].keys;
    const Range parts = rows_[wave_row].parts;
    Range rest = keys.places();
    const int32_t size = rule_.part_keys(advance(keys, rest, INT32_MAX));
    rest = keys.places();
    for (int32_t part = parts.begin; part < parts.end; ++part) {
      const int32_t begin = rest.begin;
      advance(keys, rest, size);
      parts_[part] = {wave_row, {begin, rest.begin}};
    }
    if (keys.places().empty()) return;
    const int32_t rope_width = problem_.head_shape().rope_width();
    float buffer[kTileKeyWidth];
    queries_of(wave_row).fill(buffer, [&](int head, float* query) {
      widen(problem_.q_latent.row(keys.row(), head), problem_.dtype, kTileValueWidth, query);
      if (rope_width == 0) return;
      widen(problem_.q_rope.row(keys.row(), head), problem_.dtype, rope_width, query + kTileValueWidth);
    });
  }

  // Takes up to `count` keys off the front of `places`, and returns how many. Every place counts as one, unless the
  // cuts must fall between the same visible keys wherever those stand.
  int32_t advance(const KeyList& keys, Range& places, int32_t count) const {
    int32_t taken = 0;
    if (problem_.batch_invariant) {
      for (VisibleKey key; taken < count && keys.take(places, key);) ++taken;
    } else {
      taken = std::min(count, places.size());
      places.begin += taken;
    }
    return taken;
  }

  void attend(int64_t part, AttentionTile& tile) const {
    auto [wave_row, places] = parts_[part];
    const PartialAttention partial = partial_of(part);
    std::fill_n(partial.maxima, padded_heads_, -kInfinity);
    std::fill_n(partial.sums, padded_heads_, 0.0F);
    for (bool first = true; load_tile(rows_[wave_row].keys, places, tile); first = false) {
      InterruptScope::poll();
      if (first) std::fill_n(partial.values, padded_heads_ * kTileValueWidth, 0.0F);
      attend_tile(tile, queries_of(wave_row), problem_.scale, partial);
    }
  }

  // Decodes the next visible keys of `places`. False if there is none.
  bool load_tile(const KeyList& list, Range& places, AttentionTile& tile) const {
    constexpr int kAhead = 4;
    VisibleKey keys[kTileKeys];
    int count = 0;
    while (count < kTileKeys && list.take(places, keys[count])) ++count;
    for (int64_t key = -kAhead; key < count; ++key) {
      if (key + kAhead < count) prefetch_entry(*keys[key + kAhead].cache, keys[key + kAhead].entry);
      if (key >= 0) decode_entry(*keys[key].cache, keys[key].entry, tile.keys + key * kTileKeyWidth);
    }
    std::fill_n(tile.keys + int64_t{count} * kTileKeyWidth, (round_up(count, kKeyStrip) - count) * kTileKeyWidth, 0.0F);
    tile.count = count;
    tile.biased = problem_.mask.has_bias();
    for (int key = 0; tile.biased && key < count; ++key) {
      for (int32_t head = 0; head < padded_heads_; ++head) {
        tile.biases[key * padded_heads_ + head] = head < problem_.heads ? list.bias(keys[key], head) : 0.0F;
      }
    }
    return count > 0;
  }

  // A result that is not finite may be an overflow of f32, so the reference's double sums decide.
  void merge(const WaveRow& row, Range heads) const {
    bool finite = !row.keys.overruns();
    for (int32_t head = heads.begin; head < heads.end && finite; ++head) {
      finite = merge_head(row.keys.row(), head, row.parts);
    }
    if (!finite) reference::attend_with_heads(problem_, row.keys.row(), heads);
  }

  // Returns whether the result is finite.
  bool merge_head(int32_t row, int32_t head, Range parts) const {
    float maximum = -kInfinity;
    for (int32_t part = parts.begin; part < parts.end; ++part) {
      maximum = std::max(maximum, partial_of(part).maxima[head]);
    }
    const auto for_each_used_part = [&](const auto& use) {
      for (int32_t part = parts.begin; part < parts.end; ++part) {
        const PartialAttention partial = partial_of(part);
        if (partial.sums[head] != 0.0F) use(partial, std::exp(partial.maxima[head] - maximum));
      }
    };
    float total = 0.0F;
    for_each_used_part([&](const PartialAttention& partial, float weight) { total += weight * partial.sums[head]; });
    const float sink = problem_.sinks != nullptr ? std::exp(problem_.sinks[head] - maximum) : 0.0F;
    alignas(64) float mean[kTileValueWidth] = {};
    for_each_used_part([&](const PartialAttention& partial, float weight) {
      add_scaled_values(partial.values + int64_t{head} * kTileValueWidth, weight / (total + sink), mean);
    });
    narrow_values(mean, kTileValueWidth, problem_.dtype, problem_.out.row(row, head));
    problem_.lse.row(row)[head] = maximum + std::log(total);
    if (problem_.max_logits.data != nullptr) problem_.max_logits.row(row)[head] = maximum;
    return std::all_of(mean, mean + kTileValueWidth, [](float value) { return std::isfinite(value); });
  }

  const AttentionProblem& problem_;
  PartRule rule_;
  int64_t padded_heads_;
  int32_t part_count_;  // The most in a wave.
  int32_t row_count_;   // Likewise.
  int workers_;
  WaveRow* rows_;
  Part* parts_;
  Matrix<float> queries_;
  Matrix<float> partials_;
  AttentionTile* tiles_;
};

}  // namespace

Kernel<AttentionProblem> attention_kernel() { return kernel_of<Attention, AttentionProblem>(supports); }

}  // namespace sparsemla::cpu
