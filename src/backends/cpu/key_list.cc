#include "backends/cpu/key_list.h"

#include <algorithm>

namespace sparsemla::cpu {

KeyList::KeyList(const AttentionProblem& problem, int32_t row)
    : problem_(&problem), row_(row), token_(problem.token(row)) {
  if (token_.is_padding()) return;
  visible_ = problem.mask.visible_keys(problem.batch, token_);
  own_ = {0, problem.keys.list_length(token_.request, row)};
  if (!problem.keys.sparse) own_ = own_.intersect(visible_.possible);
  extra_count_ = problem.extra.list_length(token_.request, row);
}

int32_t KeyList::most_places(const AttentionProblem& problem) {
  const auto most = [](const KeysView& keys) { return keys.sparse ? keys.columns : keys.cache.capacity(); };
  return most(problem.keys) + (problem.extra.given ? most(problem.extra) : 0);
}

bool KeyList::take(Range& places, VisibleKey& key) const {
  const int32_t own_count = own_.size();
  while (!places.empty()) {
    const int32_t place = places.begin++;
    if (place >= own_count) {
      if (look_up(problem_->extra, place - own_count, key)) return true;
    } else if (look_up(problem_->keys, own_.begin + place, key)) {
      key.biased = problem_->mask.has_bias();
      if (mask_shows(key.index)) {
        if (bias_shows(key)) return true;
      } else if (!problem_->keys.sparse) {
        places.begin = std::min({places.begin + hidden_after(key.index), own_count, places.end});
      }
    }
  }
  return false;
}

bool KeyList::look_up(const KeysView& keys, int32_t place, VisibleKey& key) const {
  const int32_t index = keys.index_at(row_, place);
  key = {&keys.cache, keys.entry(token_.request, index), index};
  return key.entry.valid();
}

bool KeyList::mask_shows(int32_t index) const {
  if (visible_.certain.contains(index)) return true;
  return visible_.possible.contains(index) && problem_->mask.shows(problem_->batch, token_, index);
}

// A key that the biases hide from every head is not read, so it may hold NaN.
bool KeyList::bias_shows(const VisibleKey& key) const {
  for (int32_t head = 0; head < problem_->heads; ++head) {
    if (bias(key, head) != -kInfinity) return true;
  }
  return false;
}

// How many keys after `index` are sure to be hidden. Doubling crosses a gap of any size in a few steps.
int32_t KeyList::hidden_after(int32_t index) const {
  int32_t hidden = 0;
  for (int32_t size = 1; index + size < own_.end; size *= 2) {
    const Range tile{index + 1, index + 1 + size};
    if (problem_->mask.classify(problem_->batch, token_, tile) != masks::TileClass::kHidden) break;
    hidden = size;
  }
  return hidden;
}

}  // namespace sparsemla::cpu
