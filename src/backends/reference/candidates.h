// The order that top-k, select and sampling share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "core/portable.h"

namespace sparsemla::reference {

// The values of one row that compete, kept in the workspace. Value is float or int64_t.
template <class Value>
class Candidates {
 public:
  struct Candidate {
    Value value;
    int32_t index;
  };

  static size_t bytes_for(int64_t count) { return count * sizeof(Candidate); }

  explicit Candidates(std::byte* workspace, bool largest = true)
      : first_(reinterpret_cast<Candidate*>(workspace)), last_(first_), largest_(largest) {}

  // NaN and the padding value of a floating type are turned away.
  void offer(Value value, int32_t index) {
    if constexpr (std::is_floating_point_v<Value>) {
      if (std::isnan(value) || value == (largest_ ? -kInfinity : kInfinity)) return;
    }
    *last_++ = {value, index};
  }

  // As select ranks them, NaN and -inf come last and tie.
  void admit(Value value, int32_t index) { *last_++ = {value, index}; }

  // Keeps only the best of the values that arrive one after another for the same block, and the first of a tie.
  void admit_to_block(Value value, int32_t block) {
    if (last_ == first_ || last_[-1].index != block) return admit(value, block);
    if (rank({value, block}) > rank(last_[-1])) last_[-1].value = value;
  }

  // The best `k`, best first. Among equal values the lowest index wins.
  std::span<Candidate> best(int32_t k) {
    const auto better = [largest = largest_](const Candidate& a, const Candidate& b) {
      if (rank(a) == rank(b)) return a.index < b.index;
      return largest ? rank(a) > rank(b) : rank(a) < rank(b);
    };
    Candidate* cut = first_ + std::min<ptrdiff_t>(k, last_ - first_);
    std::nth_element(first_, cut, last_, better);
    std::sort(first_, cut, better);
    return {first_, cut};
  }

  std::span<Candidate> best_by_index(int32_t k) {
    const std::span<Candidate> chosen = best(k);
    std::sort(chosen.begin(), chosen.end(), [](const Candidate& a, const Candidate& b) { return a.index < b.index; });
    return chosen;
  }

  // Likewise, but those that arrived `first` and `last` are always among the k. They must have arrived by index.
  std::span<Candidate> best_by_index(int32_t k, int32_t first, int32_t last) {
    if (last_ - first_ <= k) return all();
    Candidates inner = *this;
    inner.first_ += first;
    inner.last_ -= last;
    inner.best_by_index(k - first - last);
    std::copy(inner.last_, last_, first_ + (k - last));
    return {first_, first_ + k};
  }

  std::span<Candidate> all() { return {first_, last_}; }

 private:
  static Value rank(const Candidate& candidate) {
    if constexpr (std::is_floating_point_v<Value>) {
      if (std::isnan(candidate.value)) return -kInfinity;
    }
    return candidate.value;
  }

  Candidate* first_;
  Candidate* last_;
  bool largest_;
};

}  // namespace sparsemla::reference
