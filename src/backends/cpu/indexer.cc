// index_scores and select, which differ only in where the scores go.
#include <algorithm>

#include "backends/cpu/arena.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/scorer.h"
#include "backends/cpu/selector.h"
#include "backends/cpu/supports.h"
#include "backends/cpu/threads.h"
#include "backends/reference/kernels.h"

namespace sparsemla::cpu {
namespace {

class IndexScores {
 public:
  IndexScores(const IndexScoresProblem& problem, Arena& arena)
      : problem_(problem), scorer_(problem.scoring, arena, std::min(problem.scoring.rows, Scorer::kMaxWave)) {}

  void run() const {
    const auto destination = [&](int64_t row, int64_t /*place*/) { return problem_.out.row(row); };
    scorer_.for_each_wave(destination, [&](int32_t /*first*/, const Scorer::Row* rows, int32_t count) {
      parallel_for(count, [&](int64_t place) { hide_other_columns(rows[place]); });
    });
  }

 private:
  void hide_other_columns(const Scorer::Row& row) const {
    std::fill(row.scores, row.scores + row.candidates.begin, -kInfinity);
    std::fill(row.scores + row.candidates.end, row.scores + problem_.scoring.cache.capacity(), -kInfinity);
  }

  const IndexScoresProblem& problem_;
  Scorer scorer_;
};

// Keeps the scores of one wave of rows at a time.
class Select {
 public:
  Select(const SelectProblem& problem, Arena& arena) : Select(problem, arena, wave_rows(problem.scoring)) {}

  void run() const {
    const auto destination = [&](int64_t /*row*/, int64_t place) { return scores_.row(place); };
    scorer_.for_each_wave(destination, [&](int32_t first, const Scorer::Row* rows, int32_t count) {
      parallel_for(count, selector_.row_workers(count), [&](int64_t place, int worker) {
        choose(rows[place], static_cast<int32_t>(first + place), worker);
      });
    });
  }

 private:
  static int32_t wave_rows(const ScoringView& scoring) {
    constexpr size_t kScoreBytes = size_t{24} << 20;
    return fitting(std::min(scoring.rows, Scorer::kMaxWave), scoring.cache.capacity() * sizeof(float), kScoreBytes);
  }

  Select(const SelectProblem& problem, Arena& arena, int32_t wave_rows)
      : problem_(problem),
        scorer_(problem.scoring, arena, wave_rows),
        scores_(arena.take<float>(wave_rows, problem.scoring.cache.capacity())),
        selector_(arena, wave_rows, problem.scoring.cache.capacity(), problem.k) {}

  void choose(const Scorer::Row& scored, int32_t row, int worker) const {
    const Chosen<float> chosen = selector_.choose({scored.scores}, scored.candidates, problem_.k, worker);
    const SelectionView& out = problem_.out;
    int32_t* columns = out.indices.row(row);
    const bool is_short = chosen.count < std::min(problem_.k, scored.candidates.size());
    const int32_t count = is_short ? list_with_unranked(scored, problem_.k - chosen.count, columns) : chosen.count;
    if (!is_short) std::copy_n(chosen.columns, count, columns);
    if (out.scores.data != nullptr) {
      float* unused =
          std::transform(columns, columns + count, out.scores.row(row), [&](int32_t at) { return scored.scores[at]; });
      std::fill_n(unused, problem_.k - count, -kInfinity);
    }
    reference::finish_selection(problem_, scored.token, row, count);
  }

  // Lists every column that has a score to rank by, and the first `spare` candidates that have NaN or -inf.
  int32_t list_with_unranked(const Scorer::Row& scored, int32_t spare, int32_t* columns) const {
    int32_t count = 0;
    for (int32_t column = scored.candidates.begin; column < scored.candidates.end; ++column) {
      const bool ranked = scored.scores[column] > -kInfinity;
      if (!ranked && (spare == 0 || !problem_.scoring.is_candidate(scored.token, column))) continue;
      spare -= ranked ? 0 : 1;
      columns[count++] = column;
    }
    return count;
  }

  const SelectProblem& problem_;
  Scorer scorer_;
  Matrix<float> scores_;
  Selector<float> selector_;
};

}  // namespace

Kernel<IndexScoresProblem> index_scores_kernel() { return kernel_of<IndexScores, IndexScoresProblem>(supports); }
Kernel<SelectProblem> select_kernel() { return kernel_of<Select, SelectProblem>(supports); }

}  // namespace sparsemla::cpu
