// The keys that consecutive tokens of one request attend to through one key head: their own, masked, then extra ones.
#pragma once

#include <cstdint>

#include "backends/problems/grouped_attention.h"

namespace sparsemla::cpu {

struct VisibleKey {
  Entry entry;
  int32_t index = 0;
  uint32_t seen_by = 0;  // Bit t is set if token t sees it.
  bool extra = false;
};

// The places of both lists are numbered in one run, which leaves out dense keys that the mask cannot show.
class KeyList {
 public:
  static constexpr int32_t kMaxTokens = 32;

  // For the tokens from `row` on: as many as its request has left, up to `most_tokens`. Only dense keys without extra
  // ones can be shared by several.
  KeyList(const GroupedAttentionProblem& problem, int32_t row, int32_t most_tokens, int32_t key_head);

  // The most places that any list has, from shapes alone.
  static int32_t most_places(const GroupedAttentionProblem& problem);

  int32_t first_row() const { return row_; }
  int32_t tokens() const { return tokens_; }
  int32_t key_head() const { return key_head_; }
  Range heads() const { return heads_; }
  bool overruns() const { return problem_->overruns(first_, key_head_); }
  Range places() const { return {0, own_places_.size() + extra_count_}; }

  // Takes places off the front of `places` up to and including the first key that a token sees. False if there is none.
  bool take(Range& places, VisibleKey& key) const;

  // Whether any of the key's biases may be other than 0.
  bool is_biased(const VisibleKey& key) const {
    return !key.extra && (key.seen_by != all_tokens() || problem_->mask.has_bias());
  }

  // For each token, those of its heads. They are -inf for a token that does not see the key.
  void write_biases(const VisibleKey& key, float* biases) const;

 private:
  // A token sees all of `certain`, and nothing outside `possible`.
  struct Bounds {
    Range certain;
    Range possible;
  };

  Token token(int32_t member) const { return {first_.request, first_.index + member}; }
  uint32_t all_tokens() const { return ~0U >> (kMaxTokens - tokens_); }

  bool look_up(const HeadKeys& keys, int32_t place, VisibleKey& key) const;
  uint32_t seen_by(int32_t index) const;
  bool mask_shows(int32_t member, int32_t index) const;
  bool bias_shows(int32_t member, int32_t index) const;
  bool hides(Range indices) const;
  int32_t hidden_after(int32_t index) const;

  const GroupedAttentionProblem* problem_;
  int32_t row_;
  Token first_;
  int32_t tokens_ = 1;
  int32_t key_head_;
  Range heads_;
  Range own_places_;
  int32_t extra_count_ = 0;
  Range shown_to_all_{0, masks::kNoEnd};
  Bounds bounds_[kMaxTokens];
};

}  // namespace sparsemla::cpu
