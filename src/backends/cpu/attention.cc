// An item is the heads of one group, for one token or for several that share their keys. Each item's keys are cut into
// parts, threads take parts, and the parts are merged in order. The cuts never depend on the number of threads. Items
// go in waves, so that the parts' results fit in a small workspace.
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

// The most tokens of an item. A small group alone fills few lanes, and decodes a key for few products. A latent cache
// has heads enough, and with batch_invariant a token's cuts must not depend on its neighbours.
int32_t item_tokens(const GroupedAttentionProblem& problem) {
  if (!problem.grouped_keys.heads.given() || problem.keys.sparse || problem.extra.given || problem.batch_invariant) {
    return 1;
  }
  return std::min({kMaxHeads / problem.group_size(), KeyList::kMaxTokens, problem.rows});
}

TileParameters tile_parameters(const GroupedAttentionProblem& problem) {
  return {.scale = problem.scale,
          .softcap = problem.softcap,
          .value_offset = problem.grouped_keys.heads.given() ? problem.width : 0,
          .value_width = problem.head_shape().value_width};
}

// How finely items are cut.
class PartRule {
 public:
  explicit PartRule(const GroupedAttentionProblem& problem)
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

  // Small parts spread one item over many cores, and large ones spare many items the merging.
  static int32_t least_keys(const GroupedAttentionProblem& problem) {
    if (problem.splits > 0) return 1;
    const int32_t least_items = std::min(ceil_div(problem.rows, item_tokens(problem)), 32) * problem.key_heads();
    return kTileKeys * (problem.batch_invariant ? 4 : 2 * std::min(least_items, 32));
  }

  int32_t most_;
  int32_t least_keys_;
};

struct Item {
  KeyList keys;
  Range parts;

  // Q row `token * group size + head` is that head of that token.
  int32_t q_rows() const { return keys.tokens() * keys.heads().size(); }
};

struct Part {
  int32_t item;
  Range places;
};

// Where the next item starts.
struct Cursor {
  int32_t row = 0;
  int32_t key_head = 0;
};

// Decodes one key head's entries into the rows of a tile.
class EntryReader {
 public:
  explicit EntryReader(const HeadKeys& keys)
      : keys_(keys.key_cache()), values_(keys.value_cache()), has_values_(keys.has_values()) {}

  void prefetch(Entry entry) const {
    prefetch_entry(keys_, entry);
    if (has_values_) prefetch_entry(values_, entry);
  }

  void decode(Entry entry, float* row) const {
    decode_entry(keys_, entry, row);
    if (has_values_) decode_entry(values_, entry, row + keys_.layout.width());
  }

 private:
  CacheView keys_;
  CacheView values_;
  bool has_values_;
};

class Attention {
 public:
  Attention(const GroupedAttentionProblem& problem, Arena& arena)
      : problem_(problem),
        parameters_(tile_parameters(problem)),
        rule_(problem),
        item_tokens_(item_tokens(problem)),
        padded_q_rows_(pad_heads(item_tokens_ * problem.group_size())),
        item_count_(std::min(std::min(problem.rows, kWaveParts) * problem.key_heads(), kWaveParts)),
        part_count_(wave_parts(rule_.parts(KeyList::most_places(problem)), item_count_)),
        workers_(scratch_workers(part_count_, sizeof(AttentionTile))),
        items_(arena.take<Item>(item_count_)),
        parts_(arena.take<Part>(part_count_)),
        queries_(arena.take<float>(item_count_, padded_q_rows_ * problem.width)),
        partials_(arena.take<float>(part_count_, padded_q_rows_ * (2 + parameters_.value_width))),
        tiles_(arena.take<AttentionTile>(workers_)) {}

  void run() const {
    const int32_t runs = ceil_div(problem_.group_size(), kMergeHeads);
    for (Cursor next; next.row < problem_.rows;) {
      const int32_t items = plan_wave(next);
      parallel_for(items, [&](int64_t item) { prepare(static_cast<int32_t>(item)); });
      parallel_for(items_[items - 1].parts.end, workers_,
                   [&](int64_t part, int worker) { attend(part, tiles_[worker]); });
      parallel_for(int64_t{items} * runs, [&](int64_t task) {
        const Item& item = items_[task / runs];
        const int32_t head = item.keys.heads().begin + static_cast<int32_t>(task % runs * kMergeHeads);
        merge(item, item.keys.heads().intersect({head, head + kMergeHeads}));
      });
    }
  }

 private:
  static constexpr int32_t kMergeHeads = 8;

  static int32_t wave_parts(int32_t item_parts, int32_t items) {
    return std::clamp(item_parts * items, item_parts, std::max(item_parts, kWaveParts));
  }

  QueryPanels queries_of(int32_t item) const { return {queries_.row(item), items_[item].q_rows(), problem_.width}; }

  PartialAttention partial_of(int64_t part) const {
    float* memory = partials_.row(part);
    return {memory, memory + padded_q_rows_, memory + 2 * padded_q_rows_};
  }

  // Takes items from `next` on while their parts fit, and returns how many.
  int32_t plan_wave(Cursor& next) const {
    int32_t items = 0;
    for (int32_t used = 0; items < item_count_ && next.row < problem_.rows; ++items) {
      const KeyList keys(problem_, next.row, item_tokens_, next.key_head);
      const Range parts{used, used + rule_.parts(keys.places().size())};
      if (parts.end > part_count_) break;
      items_[items] = {keys, parts};
      used = parts.end;
      if (++next.key_head == problem_.key_heads()) next = {.row = next.row + keys.tokens()};
    }
    return items;
  }

  void prepare(int32_t item) const {
    const KeyList& keys = items_[item].keys;
    const Range parts = items_[item].parts;
    Range rest = keys.places();
    const int32_t size = rule_.part_keys(advance(keys, rest, INT32_MAX));
    rest = keys.places();
    for (int32_t part = parts.begin; part < parts.end; ++part) {
      const int32_t begin = rest.begin;
      advance(keys, rest, size);
      parts_[part] = {item, {begin, rest.begin}};
    }
    if (keys.places().empty()) return;
    const HeadShape shape = problem_.head_shape();
    float buffer[kTileKeyWidth];
    queries_of(item).fill(buffer, [&](int q_row, float* query) {
      const int32_t row = keys.first_row() + q_row / keys.heads().size();
      const int32_t head = keys.heads().begin + q_row % keys.heads().size();
      widen(problem_.q_latent.row(row, head), problem_.dtype, shape.value_width, query);
      if (shape.rope_width() == 0) return;
      widen(problem_.q_rope.row(row, head), problem_.dtype, shape.rope_width(), query + shape.value_width);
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
    auto [item, places] = parts_[part];
    const KeyList& keys = items_[item].keys;
    const QueryPanels queries = queries_of(item);
    const EntryReader readers[] = {EntryReader(problem_.keys_of(keys.key_head())),
                                   EntryReader(problem_.extra_of(keys.key_head()))};
    const PartialAttention partial = partial_of(part);
    std::fill_n(partial.maxima, padded_q_rows_, -kInfinity);
    std::fill_n(partial.sums, padded_q_rows_, 0.0F);
    for (bool first = true; load_tile(items_[item], readers, places, tile); first = false) {
      InterruptScope::poll();
      if (first) std::fill_n(partial.values, queries.padded_heads() * parameters_.value_width, 0.0F);
      attend_tile(tile, queries, parameters_, partial);
    }
  }

  // Decodes the next visible keys of `places`. False if there is none. The second reader is for extra keys.
  static bool load_tile(const Item& item, const EntryReader (&readers)[2], Range& places, AttentionTile& tile) {
    constexpr int kAhead = 4;
    VisibleKey keys[kTileKeys];
    int count = 0;
    while (count < kTileKeys && item.keys.take(places, keys[count])) ++count;
    for (int64_t key = -kAhead; key < count; ++key) {
      if (key + kAhead < count) readers[keys[key + kAhead].extra].prefetch(keys[key + kAhead].entry);
      if (key >= 0) readers[keys[key].extra].decode(keys[key].entry, tile.keys + key * kTileKeyWidth);
    }
    std::fill_n(tile.keys + int64_t{count} * kTileKeyWidth, (round_up(count, kKeyStrip) - count) * kTileKeyWidth, 0.0F);
    tile.count = count;
    tile.biased = std::any_of(keys, keys + count, [&](const VisibleKey& key) { return item.keys.is_biased(key); });
    const int64_t stride = pad_heads(item.q_rows());
    for (int key = 0; tile.biased && key < count; ++key) {
      float* biases = tile.biases + key * stride;
      item.keys.write_biases(keys[key], biases);
      std::fill(biases + item.q_rows(), biases + stride, 0.0F);
    }
    return count > 0;
  }

  // A result that is not finite may be an overflow of f32, or come from a key that only another token of the item sees.
  // So the reference's double sums decide.
  void merge(const Item& item, Range heads) const {
    const KeyList& keys = item.keys;
    for (int32_t token = 0; token < keys.tokens(); ++token) {
      const int32_t row = keys.first_row() + token;
      bool finite = !keys.overruns();
      for (int32_t head = heads.begin; head < heads.end && finite; ++head) {
        finite = merge_head(row, head, token * keys.heads().size() + (head - keys.heads().begin), item.parts);
      }
      if (!finite) reference::attend_with_heads(problem_, row, heads);
    }
  }

  // Returns whether the result is finite.
  bool merge_head(int32_t row, int32_t head, int32_t q_row, Range parts) const {
    float maximum = -kInfinity;
    for (int32_t part = parts.begin; part < parts.end; ++part) {
      maximum = std::max(maximum, partial_of(part).maxima[q_row]);
    }
    const auto for_each_used_part = [&](const auto& use) {
      for (int32_t part = parts.begin; part < parts.end; ++part) {
        const PartialAttention partial = partial_of(part);
        if (partial.sums[q_row] != 0.0F) use(partial, std::exp(partial.maxima[q_row] - maximum));
      }
    };
    float total = 0.0F;
    for_each_used_part([&](const PartialAttention& partial, float weight) { total += weight * partial.sums[q_row]; });
    const float sink = problem_.sinks != nullptr ? std::exp(problem_.sinks[head] - maximum) : 0.0F;
    const int width = parameters_.value_width;
    alignas(64) float mean[kTileValueWidth];
    std::fill_n(mean, width, 0.0F);
    for_each_used_part([&](const PartialAttention& partial, float weight) {
      add_scaled_values(partial.values + int64_t{q_row} * width, width, weight / (total + sink), mean);
    });
    if (problem_.gate.data != nullptr && total != 0.0F) gate(row, head, mean);
    narrow_values(mean, width, problem_.dtype, problem_.out.row(row, head));
    problem_.lse.row(row)[head] = maximum + std::log(total);
    if (problem_.max_logits.data != nullptr) problem_.max_logits.row(row)[head] = maximum;
    return std::all_of(mean, mean + width, [](float value) { return std::isfinite(value); });
  }

  void gate(int32_t row, int32_t head, float* mean) const {
    alignas(64) float gates[kTileValueWidth];
    widen(problem_.gate.row(row, head), problem_.gate.dtype, parameters_.value_width, gates);
    apply_gates(gates, parameters_.value_width, mean);
  }

  const GroupedAttentionProblem& problem_;
  TileParameters parameters_;
  PartRule rule_;
  int32_t item_tokens_;    // The most in an item.
  int64_t padded_q_rows_;  // Likewise.
  int32_t item_count_;     // The most in a wave.
  int32_t part_count_;     // Likewise.
  int workers_;
  Item* items_;
  Part* parts_;
  Matrix<float> queries_;
  Matrix<float> partials_;
  AttentionTile* tiles_;
};

}  // namespace

Kernel<GroupedAttentionProblem> attention_kernel() { return kernel_of<Attention, GroupedAttentionProblem>(supports); }

}  // namespace sparsemla::cpu
