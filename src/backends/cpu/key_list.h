// The keys that one row attends to: its own, masked, then the extra ones.
#pragma once

#include <cstdint>

#include "backends/problems/attention.h"

namespace sparsemla::cpu {

struct VisibleKey {
  const CacheView* cache = nullptr;
  Entry entry;
  int32_t index = 0;
  bool biased = false;
};

// The places of both lists are numbered in one run, which leaves out dense keys that the mask cannot show.
class KeyList {
 public:
  KeyList(const AttentionProblem& problem, int32_t row);

  // The most places that any row has, from shapes alone.
  static int32_t most_places(const AttentionProblem& problem);

  int32_t row() const { return row_; }
  bool overruns() const { return problem_->overruns(token_); }
  Range places() const { return {0, own_.size() + extra_count_}; }

  // Takes places off the front of `places` up to and including the first visible key. False if there is none.
  bool take(Range& places, VisibleKey& key) const;

  float bias(const VisibleKey& key, int32_t head) const {
    return key.biased ? problem_->mask.bias(problem_->mask.bias_place(token_, key.index), head) : 0.0F;
  }

 private:
  bool look_up(const KeysView& keys, int32_t place, VisibleKey& key) const;
  bool mask_shows(int32_t index) const;
  bool bias_shows(const VisibleKey& key) const;
  int32_t hidden_after(int32_t index) const;

  const AttentionProblem* problem_;
  int32_t row_;
  Token token_;
  masks::VisibleKeys visible_;
  Range own_;  // Places in the first list.
  int32_t extra_count_ = 0;
};

}  // namespace sparsemla::cpu
