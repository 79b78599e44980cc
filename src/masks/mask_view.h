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

enum class RuleKind { kCausal, kCausalWindow, kOpenWindow, kChunked, kPadding, kTree };

struct Rule {
  RuleKind kind = RuleKind::kCausal;
  int32_t size = 0;                 // A window or chunk.
  const int32_t* values = nullptr;  // Padding lengths or tree parents.
};

// What a mask shows one query: all of `certain`, nothing outside `possible`. Between them each key needs asking.
struct VisibleKeys {
  Range certain;
  Range possible;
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

  SPARSEMLA_PORTABLE bool has_bias() const { return bias_count > 0; }

  // The usual masks, biases aside.
  SPARSEMLA_PORTABLE bool shows_all() const { return term_count == 1 && terms[0] == 0; }
  SPARSEMLA_PORTABLE bool is_causal() const {
    return term_count == 1 && terms[0] == 1 && rules[0].kind == RuleKind::kCausal;
  }

  // Whether every query sees one unbroken range of keys.
  bool is_interval() const {
    bool unbroken = term_count == 1 && !has_bias();
    for (int rule = 0; rule < rule_count; ++rule) unbroken = unbroken && rules[rule].kind != RuleKind::kTree;
    return unbroken;
  }

  // A bound on the size of any query's `possible` range.
  int32_t widest_range() const {
    int32_t widest = kNoEnd;
    for (int rule = 0; rule < rule_count && term_count == 1; ++rule) {
      const bool bounds = rules[rule].kind == RuleKind::kCausalWindow || rules[rule].kind == RuleKind::kChunked;
      if (bounds && ((terms[0] >> rule) & 1) != 0) widest = min_of(widest, rules[rule].size);
    }
    return widest;
  }

  // Biases aside. For intervals joined by & the two ranges are equal.
  SPARSEMLA_PORTABLE VisibleKeys visible_keys(const BatchView& batch, const Token& query) const {
    // The usual masks skip the loops, which take a GPU thread half a microsecond.
    if (shows_all()) return {{0, kNoEnd}, {0, kNoEnd}};
    if (is_causal()) return {causal_keys(query), causal_keys(query)};
    VisibleKeys keys;
    SPARSEMLA_KEEP_LOOP
    for (int term = 0; term < term_count; ++term) {
      const VisibleKeys shown = term_keys(terms[term], batch, query);
      keys.possible = keys.possible.hull(shown.possible);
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
    uint32_t showing = 0;
    SPARSEMLA_KEEP_LOOP
    for (int rule = 0; rule < rule_count; ++rule) {
      if (rule_shows(rules[rule], batch, query, key)) showing |= 1U << rule;
    }
    SPARSEMLA_KEEP_LOOP
    for (int term = 0; term < term_count; ++term) {
      if ((terms[term] & ~showing) == 0) return true;
    }
    return false;
  }

  // The sum of the biases; -inf hides the key from that head.
  SPARSEMLA_PORTABLE float bias(int32_t row, int32_t position, int32_t head, int32_t key) const {
    float sum = 0.0F;
    SPARSEMLA_KEEP_LOOP
    for (int table = 0; table < bias_count; ++table) {
      const float value = biases[table].at(row, position, head, key);
      if (value == -kInfinity) return value;
      sum += value;
    }
    return sum;
  }

 private:
  SPARSEMLA_PORTABLE static VisibleKeys rule_keys(const Rule& rule, const BatchView& batch, const Token& query) {
    Range keys = causal_keys(query);
    switch (rule.kind) {
      case RuleKind::kCausal: break;
      case RuleKind::kCausalWindow: keys = window_keys(query, rule.size, true); break;
      case RuleKind::kOpenWindow: keys = window_keys(query, rule.size, false); break;
      case RuleKind::kChunked: keys = chunk_keys(query, batch.cache_start(query.request), rule.size); break;
      case RuleKind::kPadding:
        keys = unpadded_keys(batch.cache_start(query.request), rule.values[query.request.index]);
        break;
      case RuleKind::kTree:
        if (query.request.new_tokens <= kMaxTreeTokens) return {{0, query.request.cached}, keys};
        break;
    }
    return {keys, keys};
  }

  SPARSEMLA_PORTABLE static bool rule_shows(const Rule& rule, const BatchView& batch, const Token& query, int32_t key) {
    const VisibleKeys keys = rule_keys(rule, batch, query);
    if (keys.certain.contains(key)) return true;
    // Only a tree has keys that are possible and not certain.
    return keys.possible.contains(key) && ((tree_lineage(query, rule.values) >> (key - query.request.cached)) & 1) != 0;
  }

  SPARSEMLA_PORTABLE VisibleKeys term_keys(uint32_t term, const BatchView& batch, const Token& query) const {
    VisibleKeys keys{{0, kNoEnd}, {0, kNoEnd}};
    SPARSEMLA_KEEP_LOOP
    for (int rule = 0; rule < rule_count; ++rule) {
      if (((term >> rule) & 1) == 0) continue;
      const VisibleKeys shown = rule_keys(rules[rule], batch, query);
      keys = {keys.certain.intersect(shown.certain), keys.possible.intersect(shown.possible)};
    }
    return keys;
  }
};

}  // namespace sparsemla::masks
