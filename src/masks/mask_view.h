// The one run-time type behind every mask and combination, so that masks do not multiply kernels.
// Queries are never padding rows, and keys are non-negative logical indices.
#pragma once

#include <cstdint>

#include "core/batch_view.h"
#include "core/portable.h"
#include "masks/bias.h"
#include "masks/intervals.h"
#include "masks/tree.h"

namespace sparsemla::masks {

enum class RuleKind : uint8_t { kCausal, kCausalWindow, kOpenWindow, kChunked, kPadding, kTree };

struct Rule {
  RuleKind kind = RuleKind::kCausal;
  uint8_t earlier_trees = 0;
  Divisor size;                     // A window or chunk.
  const int32_t* values = nullptr;  // Padding lengths or tree parents.
};

// What a mask shows one query: all of `certain`, nothing outside `possible`. Between them each key needs asking.
struct VisibleKeys {
  Range certain;
  Range possible;
  // `possible` in two parts, which a union may leave apart: the first keys, and any others.
  int32_t first_keys = 0;
  Range others;
};

enum class TileClass { kHidden, kPartial, kVisible };

// A key is visible if every rule of any one term shows it and its bias is not -inf.
// The default is one term without rules, which shows everything.
struct MaskView {
  static constexpr int kMaxRules = 8;
  static constexpr int kMaxTerms = 18;

  Rule rules[kMaxRules] = {};
  BiasTable biases[kMaxRules] = {};
  uint8_t terms[kMaxTerms] = {};  // Bit r stands for rule r.
  int32_t rule_count = 0;
  int32_t bias_count = 0;
  int32_t term_count = 1;
  TreeView tree;  // The first, which gives the positions. The nodes of any others follow its own.

  SPARSEMLA_PORTABLE bool has_bias() const { return bias_count > 0; }

  // The usual masks, biases aside.
  SPARSEMLA_PORTABLE bool shows_all() const { return term_count == 1 && terms[0] == 0; }
  SPARSEMLA_PORTABLE bool is_causal() const {
    return term_count == 1 && terms[0] == 1 && rules[0].kind == RuleKind::kCausal;
  }

  // Whether every query sees one unbroken range of keys.
  bool is_interval() const { return term_count == 1 && !has_bias() && !tree.given(); }

  // A bound on the size of any query's `possible` range.
  int32_t widest_range() const {
    int32_t widest = kNoEnd;
    for (int rule = 0; rule < rule_count && term_count == 1 && !tree.given(); ++rule) {
      const bool bounds = rules[rule].kind == RuleKind::kCausalWindow || rules[rule].kind == RuleKind::kChunked;
      if (bounds && ((terms[0] >> rule) & 1) != 0) widest = min_of(widest, rules[rule].size.value());
    }
    return widest;
  }

  // Biases aside. For intervals joined by & the two ranges are equal.
  SPARSEMLA_PORTABLE VisibleKeys visible_keys(const BatchView& batch, const Token& query) const {
    // The usual masks skip the loops, which take a GPU thread half a microsecond.
    if (shows_all()) return {{0, kNoEnd}, {0, kNoEnd}, kNoEnd, {}};
    if (is_causal()) return {causal_keys(query.position()), causal_keys(query.position()), query.visible(), {}};
    VisibleKeys keys;
    SPARSEMLA_KEEP_LOOP
    for (int term = 0; term < term_count; ++term) {
      const VisibleKeys shown = term_keys(terms[term], batch, query);
      keys.possible = keys.possible.hull(shown.possible);
      if (shown.possible.begin == 0) keys.first_keys = max_of(keys.first_keys, shown.possible.end);
      if (shown.possible.begin != 0) keys.others = keys.others.hull(shown.possible);
      if (shown.certain.size() > keys.certain.size()) keys.certain = shown.certain;
    }
    return keys;
  }

  // Biases aside. A partial tile may turn out to be hidden or visible; the other two answers are sure.
  SPARSEMLA_PORTABLE TileClass classify(const BatchView& batch, const Token& query, Range tile) const {
    TileClass result = TileClass::kHidden;
    SPARSEMLA_KEEP_LOOP
    for (int term = 0; term < term_count; ++term) {
      const VisibleKeys shown = term_keys(terms[term], batch, query);
      if (shown.certain.covers(tile)) return TileClass::kVisible;
      if (!shown.possible.intersect(tile).empty()) result = TileClass::kPartial;
    }
    return result;
  }

  // The rule for one key, biases aside.
  SPARSEMLA_PORTABLE bool shows(const BatchView& batch, const Token& query, int32_t key) const {
    uint32_t showing = trees_showing(query, key);
    const int32_t query_position = position_of(query, query.position());
    const int32_t cache_start = batch.cache_start(query.request);
    const int32_t key_position = position_of(query, key);
    SPARSEMLA_KEEP_LOOP
    for (int rule = 0; rule < rule_count; ++rule) {
      if (rule_positions(rules[rule], query.request.index, cache_start, query_position).contains(key_position))
        showing |= 1U << rule;
    }
    SPARSEMLA_KEEP_LOOP
    for (int term = 0; term < term_count; ++term) {
      if ((terms[term] & ~showing) == 0) return true;
    }
    return false;
  }

  SPARSEMLA_PORTABLE BiasPlace bias_place(const Token& query, int32_t key) const {
    return {query.row(), key, position_of(query, query.position()) - position_of(query, key)};
  }

  // The sum of the biases; -inf hides the key from that head.
  SPARSEMLA_PORTABLE float bias(const BiasPlace& place, int32_t head) const {
    float sum = 0.0F;
    SPARSEMLA_KEEP_LOOP
    for (int table = 0; table < bias_count; ++table) {
      const float value = biases[table].at(place, head);
      if (value == -kInfinity) return value;
      sum += value;
    }
    return sum;
  }

 private:
  SPARSEMLA_PORTABLE TreeView tree_of(const Rule& rule) const {
    return {tree.nodes + int64_t{rule.earlier_trees} * tree.rows, tree.rows};
  }

  SPARSEMLA_PORTABLE int32_t position_of(const Token& query, int32_t key) const {
    return tree.position(query.row(), query.position(), key);
  }

  // A bit for each rule that is a tree and shows the key.
  SPARSEMLA_PORTABLE uint32_t trees_showing(const Token& query, int32_t key) const {
    uint32_t showing = 0;
    SPARSEMLA_KEEP_LOOP
    for (int rule = 0; rule < rule_count && tree.given(); ++rule) {
      if (rules[rule].kind != RuleKind::kTree) continue;
      if (tree_of(rules[rule]).shows(query.row(), query.position(), key)) showing |= 1U << rule;
    }
    return showing;
  }

  // What a rule shows to the query at `position`. A tree does not go by positions, and has none.
  SPARSEMLA_PORTABLE static Range rule_positions(const Rule& rule, int32_t request, int32_t cache_start,
                                                 int32_t position) {
    switch (rule.kind) {
      case RuleKind::kCausal: return causal_keys(position);
      case RuleKind::kCausalWindow: return window_keys(position, rule.size.value(), true);
      case RuleKind::kOpenWindow: return window_keys(position, rule.size.value(), false);
      case RuleKind::kChunked: return chunk_keys(position, cache_start, rule.size);
      case RuleKind::kPadding: return unpadded_keys(cache_start, rule.values[request]);
      case RuleKind::kTree: break;
    }
    return {};
  }

  SPARSEMLA_PORTABLE VisibleKeys term_keys(uint32_t term, const BatchView& batch, const Token& query) const {
    const int32_t position = position_of(query, query.position());
    const int32_t cache_start = batch.cache_start(query.request);
    Range positions{0, kNoEnd};
    SPARSEMLA_KEEP_LOOP
    for (int rule = 0; rule < rule_count; ++rule) {
      if (((term >> rule) & 1) == 0 || rules[rule].kind == RuleKind::kTree) continue;
      positions = positions.intersect(rule_positions(rules[rule], query.request.index, cache_start, position));
    }
    if (!tree.given()) return {positions, positions};

    // A draft's position lies between the cached tokens' and its own logical index.
    VisibleKeys keys{positions.intersect({0, tree.first_branch(query.row(), query.position())}),
                     {positions.begin, positions.end <= query.request.cached ? positions.end : kNoEnd}};
    SPARSEMLA_KEEP_LOOP
    for (int rule = 0; rule < rule_count; ++rule) {
      if (((term >> rule) & 1) == 0 || rules[rule].kind != RuleKind::kTree) continue;
      keys.certain.end = min_of(keys.certain.end, tree_of(rules[rule]).first_branch(query.row(), query.position()));
      keys.possible.end = min_of(keys.possible.end, query.visible());
    }
    return keys;
  }
};

}  // namespace sparsemla::masks
