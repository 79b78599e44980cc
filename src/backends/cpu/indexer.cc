// index_scores and select, which differ only in where the scores go.
#include <algorithm>
#include <span>

#include "backends/cpu/arena.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/scorer.h"
#include "backends/cpu/selector.h"
#include "backends/cpu/supports.h"
#include "backends/cpu/threads.h"
#include "backends/reference/kernels.h"

namespace sparsemla::cpu {
namespace {

using Rows = std::span<const Scorer::Row>;

class IndexScores {
 public:
  IndexScores(const IndexScoresProblem& problem, Arena& arena)
      : problem_(problem), scorer_(problem.scoring, problem.options, arena, /*row_bytes=*/0) {}

  void run() const {
    const auto destination = [&](int32_t row, int32_t group, int64_t /*place*/) {
      return problem_.scores_of(row, group);
    };
    scorer_.for_each_wave(destination, [&](Rows rows) {
      parallel_for(std::ssize(rows), [&](int64_t place) { hide_other_columns(rows[place]); });
    });
  }

 private:
  void hide_other_columns(const Scorer::Row& row) const {
    const Range own = row.candidates.range();
    std::fill(row.scores, row.scores + own.begin, -kInfinity);
    std::fill(row.scores + own.end, row.scores + problem_.scoring.cache.capacity(), -kInfinity);
  }

  const IndexScoresProblem& problem_;
  Scorer scorer_;
};

// What a choice ranks in a scored row: its entries, or its blocks. One that is no candidate scores -inf.
class Items {
 public:
  // For blocks, their scores take the place of the entries'.
  Items(const Scorer::Row& row, int32_t block) : row_(row), block_(block) {
    if (block == 1) return;
    const Range blocks = range();
    for (int32_t id = blocks.begin; id < blocks.end; ++id) row.scores[id] = best_score(entries_of(id));
  }

  const float* scores() const { return row_.scores; }

  Range range() const {
    const Range entries = row_.candidates.range();
    return entries.empty() ? Range{} : Range{entries.begin / block_, ceil_div(entries.end, block_)};
  }

  bool is_candidate(int32_t item) const { return first_candidate(entries_of(item)) >= 0; }

 private:
  Range entries_of(int32_t item) const {
    return row_.candidates.range().intersect({item * block_, (item + 1) * block_});
  }

  int32_t first_candidate(Range entries) const {
    for (int32_t column = entries.begin; column < entries.end; ++column) {
      if (row_.candidates.contains(column)) return column;
    }
    return -1;
  }

  // NaN and -inf tie, so among nothing else the first candidate is the best.
  float best_score(Range entries) const {
    float best = -kInfinity;
    for (int32_t column = entries.begin; column < entries.end; ++column) best = std::max(best, row_.scores[column]);
    const int32_t first = best > -kInfinity ? -1 : first_candidate(entries);
    return first >= 0 ? row_.scores[first] : best;
  }

  const Scorer::Row& row_;
  int32_t block_;
};

// Keeps the scores of one wave of rows at a time.
class Select {
 public:
  Select(const SelectProblem& problem, Arena& arena) : Select(problem, arena, problem.scoring.cache.capacity()) {}

  void run() const {
    const auto destination = [&](int32_t /*row*/, int32_t /*group*/, int64_t place) { return scores_.row(place); };
    scorer_.for_each_wave(destination, [&](Rows rows) {
      const auto count = static_cast<int32_t>(rows.size());
      parallel_for(count, selector_.row_workers(count), [&](int64_t place, int worker) {
        if (problem_.wants_entries_too()) choose(rows[place], problem_.entries, worker);
        choose(rows[place], problem_.choice(), worker);
      });
    });
  }

 private:
  Select(const SelectProblem& problem, Arena& arena, int32_t capacity)
      : problem_(problem),
        scorer_(problem.scoring, problem.options, arena, capacity * sizeof(float)),
        scores_(arena.take<float>(scorer_.wave_rows(), capacity)),
        selector_(arena, scorer_.wave_rows(), capacity, std::max(problem.k, problem.entries.k)) {}

  void choose(const Scorer::Row& row, const Choice& choice, int worker) const {
    const Items items(row, choice.block);
    const SelectionRow out = choice.out.of(row.index, row.group);
    const int32_t count = list_chosen(items, choice, out.indices, worker);
    if (out.scores != nullptr) {
      float* unused =
          std::transform(out.indices, out.indices + count, out.scores, [&](int32_t at) { return items.scores()[at]; });
      std::fill_n(unused, choice.k - count, -kInfinity);
    }
    reference::finish_selection(problem_, choice, row.candidates.token(), out, count);
  }

  // The first candidates, then the best of those between, then the last. Returns how many they are.
  int32_t list_chosen(const Items& items, const Choice& choice, int32_t* chosen, int worker) const {
    const Range all = items.range();
    Range between = all;
    int32_t count = 0;
    for (; count < choice.first && !between.empty(); ++between.begin) {
      if (items.is_candidate(between.begin)) chosen[count++] = between.begin;
    }
    for (int32_t found = 0; found < choice.last && !between.empty();)
      found += items.is_candidate(--between.end) ? 1 : 0;
    count += list_best(items, between, choice.k - choice.first - choice.last, chosen + count, worker);
    for (int32_t item = between.end; item < all.end; ++item) {
      if (items.is_candidate(item)) chosen[count++] = item;
    }
    return count;
  }

  int32_t list_best(const Items& items, Range range, int32_t k, int32_t* chosen, int worker) const {
    const Chosen<float> best = selector_.choose({items.scores()}, range, k, worker);
    if (best.count < std::min(k, range.size())) return list_with_unranked(items, range, k - best.count, chosen);
    std::copy_n(best.columns, best.count, chosen);
    return best.count;
  }

  // Lists every item that has a score to rank by, and the first `spare` candidates that have NaN or -inf.
  static int32_t list_with_unranked(const Items& items, Range range, int32_t spare, int32_t* chosen) {
    int32_t count = 0;
    for (int32_t item = range.begin; item < range.end; ++item) {
      const bool ranked = items.scores()[item] > -kInfinity;
      if (!ranked && (spare == 0 || !items.is_candidate(item))) continue;
      spare -= ranked ? 0 : 1;
      chosen[count++] = item;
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
