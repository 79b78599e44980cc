// The keys of a group: consecutive tokens of one request that walk one list of key tiles together.
#pragma once

#include <cstdint>

#include "backends/problems/attention.h"

namespace sparsemla {

// Each token has one bit of a byte that says who sees a key.
inline constexpr int32_t kMaxGroupTokens = 8;

struct KeyTile {
  bool extra = false;
  Range places;
};

// The tiles of the main keys come first, and then those of the extra ones.
SPARSEMLA_PORTABLE int32_t count_tiles(Range main_places, int32_t extra_places, int32_t tile_keys) {
  return ceil_div(main_places.size(), tile_keys) + ceil_div(extra_places, tile_keys);
}

// Empty past the last tile. Unsigned places have room for the few tiles that a look-ahead may ask for there.
SPARSEMLA_PORTABLE KeyTile find_tile(Range main_places, int32_t extra_places, int32_t index, int32_t tile_keys) {
  const int32_t main_tiles = ceil_div(main_places.size(), tile_keys);
  const bool extra = index >= main_tiles;
  const uint32_t end = extra ? extra_places : main_places.end;
  const uint32_t begin =
      (extra ? 0 : main_places.begin) + static_cast<uint32_t>(extra ? index - main_tiles : index) * tile_keys;
  return {extra, {static_cast<int32_t>(min_of(begin, end)), static_cast<int32_t>(min_of(begin + tile_keys, end))}};
}

class GroupKeys {
 public:
  GroupKeys() = default;

  // Several tokens make a group only where the keys are dense and there are no extra ones.
  SPARSEMLA_PORTABLE GroupKeys(const AttentionProblem& problem, const Token& first, int32_t tokens)
      : first_(first), tokens_(tokens) {
    SPARSEMLA_KEEP_LOOP
    for (int32_t member = 0; member < tokens; ++member) include(problem, token(member));
    if (!problem.extra.given && (places_.empty() || places_.begin - second_places_ < kLeastGap)) {
      places_ = places(problem);
      second_places_ = 0;
    }
  }

  SPARSEMLA_PORTABLE Token token(int32_t member) const { return {first_.request, first_.index + member}; }
  SPARSEMLA_PORTABLE uint32_t all_tokens() const { return (1U << tokens_) - 1; }

  // The places in the main list that any token may see.
  SPARSEMLA_PORTABLE Range places(const AttentionProblem& problem) const {
    return problem.extra.given ? places_ : places_.hull({0, second_places_});
  }

  SPARSEMLA_PORTABLE int32_t tiles(int32_t tile_keys) const { return count_tiles(places_, second_places_, tile_keys); }

  SPARSEMLA_PORTABLE KeyTile tile(const AttentionProblem& problem, int32_t index, int32_t tile_keys) const {
    const KeyTile tile = find_tile(places_, second_places_, index, tile_keys);
    return {tile.extra && problem.extra.given, tile.places};
  }

  // Whether the mask hides a whole tile of dense keys from every token.
  SPARSEMLA_PORTABLE bool hides(const AttentionProblem& problem, const KeyTile& tile) const {
    if (tile.extra || problem.keys.sparse) return false;
    SPARSEMLA_KEEP_LOOP
    for (int32_t member = 0; member < tokens_; ++member) {
      const Token query = token(member);
      if (query.is_padding()) continue;
      if (problem.mask.classify(problem.batch, query, tile.places) != masks::TileClass::kHidden) return false;
    }
    return true;
  }

  // Bit m is set if token m sees the main key with this non-negative index.
  SPARSEMLA_PORTABLE uint32_t seen_by(const AttentionProblem& problem, int32_t index) const {
    // Without a tree, a lone token sees all of the first keys.
    const bool among_first =
        tokens_ == 1 && !problem.extra.given && !problem.mask.tree.given() && index < second_places_;
    const bool shown = among_first || shown_to_all_.contains(index);
    if (shown && !problem.mask.has_bias()) return all_tokens();
    uint32_t seen = 0;
    SPARSEMLA_KEEP_LOOP
    for (int32_t member = 0; member < tokens_; ++member) {
      if ((shown || shows(problem, token(member), index)) && bias_shows(problem, token(member), index))
        seen |= 1U << member;
    }
    return seen;
  }

 private:
  // With a gap of a tile or more, two ranges have no more tiles than their hull.
  static constexpr int32_t kLeastGap = 64;

  SPARSEMLA_PORTABLE void include(const AttentionProblem& problem, const Token& query) {
    if (query.is_padding()) {
      shown_to_all_ = {};
      return;
    }
    const Range list{0, problem.keys.list_length(query.request, query.row())};
    const masks::VisibleKeys visible = problem.mask.visible_keys(problem.batch, query);
    const bool sparse = problem.keys.sparse;
    const bool in_two_parts = !sparse && !problem.extra.given;
    second_places_ = in_two_parts ? max_of(second_places_, min_of(visible.first_keys, list.end))
                                  : problem.extra.list_length(query.request, query.row());
    places_ =
        places_.hull(sparse ? list : list.intersect(visible.others.hull({0, in_two_parts ? 0 : visible.first_keys})));
    shown_to_all_ = shown_to_all_.intersect(sparse ? visible.certain : list.intersect(visible.certain));
  }

  SPARSEMLA_PORTABLE static bool shows(const AttentionProblem& problem, const Token& query, int32_t index) {
    if (query.is_padding()) return false;
    if (!problem.keys.sparse && index >= problem.keys.list_length(query.request, query.row())) return false;
    return problem.mask.shows(problem.batch, query, index);
  }

  SPARSEMLA_PORTABLE static bool heads_share_biases(const masks::MaskView& mask) {
    SPARSEMLA_KEEP_LOOP
    for (int table = 0; table < mask.bias_count; ++table) {
      if (mask.biases[table].values.strides[1] != 0) return false;
    }
    return true;
  }

  // A key that the bias hides from every head must not be loaded, for it may hold NaN.
  SPARSEMLA_PORTABLE static bool bias_shows(const AttentionProblem& problem, const Token& query, int32_t index) {
    if (!problem.mask.has_bias()) return true;
    const masks::BiasPlace place = problem.mask.bias_place(query, index);
    SPARSEMLA_KEEP_LOOP
    for (int32_t head = 0; head < problem.heads; ++head) {
      if (problem.mask.bias(place, head) != -kInfinity) return true;
      if (head == 0 && heads_share_biases(problem.mask)) break;
    }
    return false;
  }

  Token first_;
  int32_t tokens_ = 0;
  Range places_;
  // The places of the extra list. Without one, those of the first main keys, if a window has left them far behind.
  int32_t second_places_ = 0;
  Range shown_to_all_{0, masks::kNoEnd};
};

}  // namespace sparsemla
