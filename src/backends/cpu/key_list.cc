#include "backends/cpu/key_list.h"

#include <algorithm>

namespace sparsemla::cpu {

KeyList::KeyList(const GroupedAttentionProblem& problem, int32_t row, int32_t most_tokens, int32_t key_head)
    : problem_(&problem), row_(row), first_(problem.token(row)), key_head_(key_head), heads_(problem.group(key_head)) {
  if (first_.is_padding()) return;
  tokens_ = std::min({most_tokens, first_.request.new_tokens - first_.index, problem.rows - row});
  for (int32_t member = 0; member < tokens_; ++member) {
    const masks::VisibleKeys visible = problem.mask.visible_keys(problem.batch, token(member));
    const Range list{0, problem.keys_of(key_head).list_length(first_.request, row + member)};
    Bounds& bounds = bounds_[member];
    bounds = {visible.certain, visible.possible};
    if (!problem.keys.sparse) bounds = {list.intersect(visible.certain), list.intersect(visible.possible)};
    own_places_ = own_places_.hull(problem.keys.sparse ? list : bounds.possible);
    shown_to_all_ = shown_to_all_.intersect(bounds.certain);
  }
  extra_count_ = problem.extra_of(key_head).list_length(first_.request, row);
}

int32_t KeyList::most_places(const GroupedAttentionProblem& problem) {
  return problem.keys_of(0).most_places() + (problem.extra.given ? problem.extra_of(0).most_places() : 0);
}

bool KeyList::take(Range& places, VisibleKey& key) const {
  const int32_t own_count = own_places_.size();
  while (!places.empty()) {
    const int32_t place = places.begin++;
    key.extra = place >= own_count;
    if (key.extra) {
      key.seen_by = all_tokens();
      if (look_up(problem_->extra_of(key_head_), place - own_count, key)) return true;
    } else if (look_up(problem_->keys_of(key_head_), own_places_.begin + place, key)) {
      key.seen_by = seen_by(key.index);
      if (key.seen_by != 0) return true;
      if (problem_->keys.sparse) continue;
      places.begin = std::min({places.begin + hidden_after(key.index), own_count, places.end});
    }
  }
  return false;
}

void KeyList::write_biases(const VisibleKey& key, float* biases) const {
  const masks::MaskView& mask = problem_->mask;
  for (int32_t member = 0; member < tokens_; ++member) {
    const bool seen = ((key.seen_by >> member) & 1) != 0;
    if (!seen || key.extra || !mask.has_bias()) {
      biases = std::fill_n(biases, heads_.size(), seen ? 0.0F : -kInfinity);
      continue;
    }
    const masks::BiasPlace place = mask.bias_place(token(member), key.index);
    for (int32_t head = heads_.begin; head < heads_.end; ++head) *biases++ = mask.bias(place, head);
  }
}

bool KeyList::look_up(const HeadKeys& keys, int32_t place, VisibleKey& key) const {
  key.index = keys.index_at(row_, place);
  key.entry = keys.entry(first_.request, key.index);
  return key.entry.valid();
}

uint32_t KeyList::seen_by(int32_t index) const {
  if (shown_to_all_.contains(index) && !problem_->mask.has_bias()) return all_tokens();
  uint32_t seen = 0;
  for (int32_t member = 0; member < tokens_; ++member) {
    if (mask_shows(member, index) && bias_shows(member, index)) seen |= 1U << member;
  }
  return seen;
}

bool KeyList::mask_shows(int32_t member, int32_t index) const {
  const auto& [certain, possible] = bounds_[member];
  if (certain.contains(index)) return true;
  return possible.contains(index) && problem_->mask.shows(problem_->batch, token(member), index);
}

// A key that the biases hide from every head is not read, so it may hold NaN.
bool KeyList::bias_shows(int32_t member, int32_t index) const {
  const masks::MaskView& mask = problem_->mask;
  if (!mask.has_bias()) return true;
  const masks::BiasPlace place = mask.bias_place(token(member), index);
  for (int32_t head = heads_.begin; head < heads_.end; ++head) {
    if (mask.bias(place, head) != -kInfinity) return true;
  }
  return false;
}

bool KeyList::hides(Range indices) const {
  for (int32_t member = 0; member < tokens_; ++member) {
    if (problem_->mask.classify(problem_->batch, token(member), indices) != masks::TileClass::kHidden) return false;
  }
  return true;
}

// How many keys after `index` are sure to be hidden. Doubling crosses a gap of any size in a few steps.
int32_t KeyList::hidden_after(int32_t index) const {
  int32_t hidden = 0;
  for (int32_t size = 1; index + size < own_places_.end && hides({index + 1, index + 1 + size}); size *= 2) {
    hidden = size;
  }
  return hidden;
}

}  // namespace sparsemla::cpu
