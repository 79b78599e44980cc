// Index scores for a wave of consecutive rows, behind index_scores and select. With groups, each group of a token has a
// row of its own here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/cpu/arena.h"
#include "backends/cpu/simd/index_tile.h"
#include "backends/reference/candidate_columns.h"

namespace sparsemla::cpu {

class Scorer {
 public:
  struct Row {
    int32_t index;  // Of the token, in the call's tensors.
    int32_t group;
    reference::CandidateColumns candidates;
    PackedIndexQuery query;  // Of all the token's heads.
    float* scores;           // From column 0.
  };

  // The caller keeps `row_bytes` for each row of a wave, which limits how many it has.
  Scorer(const ScoringView& scoring, const ScoringOptions& options, Arena& arena, size_t row_bytes);

  int32_t wave_rows() const { return wave_rows_; }

  // For each wave in turn, writes the scores of every row's range of candidates to destination(index, group, place in
  // the wave), with -inf for those that are none. Then calls finish(the wave's Rows).
  template <class Destination, class Finish>
  void for_each_wave(const Destination& destination, const Finish& finish) const {
    const int32_t groups = options_.groups;
    for (int32_t first = 0; first < scoring_.rows * groups; first += wave_rows_) {
      const int32_t count = std::min(wave_rows_, scoring_.rows * groups - first);
      parallel_for(count, [&](int64_t place) {
        const auto row = static_cast<int32_t>(first + place);
        prepare(row / groups, row % groups, place, destination(row / groups, row % groups, place));
      });
      const std::span<const Row> rows(rows_, count);
      score(rows);
      finish(rows);
    }
  }

 private:
  void prepare(int32_t index, int32_t group, int64_t place, float* scores) const;
  void score(std::span<const Row> rows) const;

  const ScoringView& scoring_;
  const ScoringOptions& options_;
  int32_t wave_rows_;
  Row* rows_;
  Matrix<float> words_;
  Matrix<float> weights_;
  Matrix<std::byte> marks_;
};

}  // namespace sparsemla::cpu
