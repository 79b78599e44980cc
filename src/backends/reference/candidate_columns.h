// Which columns one group of heads scores in one row, for both host back ends.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backends/problems/indexer.h"

namespace sparsemla::reference {

class CandidateColumns {
 public:
  // One byte for each block that `within` could list.
  static size_t bytes_for(const ScoringView& scoring, const ScoringOptions& options) {
    return options.within.given() ? ceil_div(scoring.cache.capacity(), options.within.size.value()) : 0;
  }

  CandidateColumns(const ScoringView& scoring, const ScoringOptions& options, int32_t row, int32_t group,
                   std::byte* memory)
      : scoring_(&scoring),
        token_(scoring.batch.token(row)),
        range_(scoring.candidates(token_)),
        block_(options.within.size) {
    const BlocksView& within = options.within;
    if (!within.given() || range_.empty()) return;
    const Range blocks{0, ceil_div(range_.end, block_.value())};
    std::fill_n(memory, blocks.end, std::byte{0});
    for (int32_t place = 0; place < within.count; ++place) {
      if (const int32_t id = within.ids.row(row, group)[place]; blocks.contains(id)) memory[id] = kListed;
    }
    marks_ = memory;
  }

  const Token& token() const { return token_; }

  // It holds every candidate, and also holes, other branches and blocks that are not listed.
  Range range() const { return range_; }

  // For a column within the range.
  bool contains(int32_t column) const {
    return (marks_ == nullptr || marks_[block_.quotient(column)] == kListed) && scoring_->is_candidate(token_, column);
  }

  // The part of `columns` that lies within the range and in the first listed block there. Empty if there is none.
  Range first_run(Range columns) const {
    columns = columns.intersect(range_);
    if (marks_ == nullptr || columns.empty()) return columns;
    const std::byte* end = marks_ + block_.quotient(columns.end - 1) + 1;
    const auto id = static_cast<int32_t>(std::find(marks_ + block_.quotient(columns.begin), end, kListed) - marks_);
    return columns.intersect({id * block_.value(), (id + 1) * block_.value()});
  }

 private:
  static constexpr std::byte kListed{1};

  const ScoringView* scoring_;
  Token token_;
  Range range_;
  Divisor block_;
  const std::byte* marks_ = nullptr;
};

}  // namespace sparsemla::reference
