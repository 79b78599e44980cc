// Index scores for a wave of consecutive rows, behind index_scores and select.
#pragma once

#include <cstdint>

#include "backends/cpu/arena.h"
#include "backends/cpu/simd/index_tile.h"

namespace sparsemla::cpu {

class Scorer {
 public:
  static constexpr int32_t kMaxWave = 128;

  struct Row {
    Token token;
    Range candidates;
    PackedIndexQuery query;
    float* scores = nullptr;  // From column 0.
  };

  // `wave_rows` is at most kMaxWave.
  Scorer(const ScoringView& scoring, Arena& arena, int32_t wave_rows);

  // For each wave in turn, writes the scores of every row's candidates to destination(row, place in the wave), with
  // -inf for holes and other branches. Then calls finish(first row of the wave, its Rows, their count).
  template <class Destination, class Finish>
  void for_each_wave(const Destination& destination, const Finish& finish) const {
    for (int32_t first = 0; first < scoring_.rows; first += wave_rows_) {
      const int32_t count = std::min(wave_rows_, scoring_.rows - first);
      parallel_for(count, [&](int64_t place) { prepare(first + place, place, destination(first + place, place)); });
      score(count);
      finish(first, rows_, count);
    }
  }

 private:
  void prepare(int64_t row, int64_t place, float* scores) const;
  void score(int32_t count) const;

  const ScoringView& scoring_;
  int32_t wave_rows_;
  Row* rows_;
  Matrix<float> words_;
  Matrix<float> weights_;
};

}  // namespace sparsemla::cpu
