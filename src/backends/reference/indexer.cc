// Index scores, and selection from them.
#include <algorithm>
#include <numeric>

#include "backends/interruption.h"
#include "backends/reference/candidates.h"
#include "backends/reference/kernels.h"
#include "backends/reference/vectors.h"
#include "core/limits.h"
#include "core/pools.h"

namespace sparsemla::reference {
namespace {

// Returns the factor that is left out of `key`: the entry's scale if it has only one, since that multiplies the score.
float load_index_key(const CacheView& cache, Entry entry, float* key) {
  if (cache.layout.scales.group_channels != cache.layout.width()) {
    load_entry(cache, entry, key);
    return 1.0F;
  }
  load_segment(cache.row(entry), cache.layout.quantized, key);
  return cache.group_scale(entry, 0);
}

// Calls `use(score, column)` for each candidate of a row.
template <class Use>
void score_row(const ScoringView& scoring, const Token& token, int32_t row, const Use& use) {
  const CacheView& cache = scoring.cache;
  const int32_t width = cache.layout.width();
  float queries[kMaxHeads][kMaxIndexWidth];
  for (int32_t head = 0; head < scoring.heads; ++head) {
    load_floats(scoring.q.row(row, head), DType::kFloat8E4M3, width, queries[head]);
  }
  const Range columns = scoring.candidates(token);
  for (int32_t column = columns.begin; column < columns.end; ++column) {
    InterruptScope::poll_at(column);
    if (!scoring.is_candidate(token, column)) continue;
    const Entry entry = cache.logical_entry(token.request.index, column);
    float key[kMaxIndexWidth];
    const float scale = load_index_key(cache, entry, key);
    double sum = scoring.overruns(token.request) ? kNaN : 0.0;
    for (int32_t head = 0; head < scoring.heads; ++head) {
      sum += scoring.weights.row(row)[head] * std::max(dot(queries[head], key, width), 0.0);
    }
    use(static_cast<float>(scale * sum), column);
  }
}

// Writes the first k indices and scores of a row, and returns how many of them are valid.
int32_t write_best(Candidates<float>& candidates, int32_t k, const SelectionView& out, int32_t row) {
  const auto chosen = candidates.best_by_index(k);
  const auto count = static_cast<int32_t>(chosen.size());
  for (int32_t place = 0; place < k; ++place) {
    out.indices.row(row)[place] = place < count ? chosen[place].index : -1;
    if (out.scores.data != nullptr) out.scores.row(row)[place] = place < count ? chosen[place].value : -kInfinity;
  }
  return count;
}

// Replaces `count` pool ids with their positions, and returns how many those are.
int32_t expand_in_place(const SelectProblem& problem, const Token& token, int32_t* indices, int32_t count) {
  const int32_t kpool = problem.scoring.kpool.value();
  // Backwards, so that no id is overwritten before it is read.
  for (int32_t place = count * kpool - 1; place >= 0; --place) {
    indices[place] = indices[place / kpool] * kpool + place % kpool;
  }
  const Range tail = problem.always_select_tail ? tail_positions(token, kpool) : Range{};
  const int32_t pooled = count * kpool;
  std::iota(indices + pooled, indices + pooled + tail.size(), tail.begin);
  return pooled + tail.size();
}

}  // namespace

Status index_scores(const IndexScoresProblem& problem, const Launch& /*launch*/) {
  const ScoringView& scoring = problem.scoring;
  for (int32_t row = 0; row < scoring.rows; ++row) {
    InterruptScope::poll();
    float* out = problem.out.row(row);
    std::fill_n(out, scoring.cache.capacity(), -kInfinity);
    score_row(scoring, scoring.batch.token(row), row, [out](float score, int32_t column) { out[column] = score; });
  }
  return {};
}

void finish_selection(const SelectProblem& problem, const Token& token, int32_t row, int32_t count) {
  int32_t* indices = problem.out.indices.row(row);
  if (problem.expand) count = expand_in_place(problem, token, indices, count);
  if (problem.to_slots) {
    const CacheView& cache = problem.slots_in;
    for (int32_t place = 0; place < count; ++place) {
      indices[place] = cache.slot_of(cache.logical_entry(token.request.index, indices[place]));
    }
  }
  std::fill(indices + count, indices + problem.out.columns, -1);
  problem.out.lengths[row] = count;
}

size_t select_workspace(const SelectProblem& problem, int /*device*/) {
  return Candidates<float>::bytes_for(problem.scoring.cache.capacity());
}

Status select(const SelectProblem& problem, const Launch& launch) {
  for (int32_t row = 0; row < problem.scoring.rows; ++row) {
    InterruptScope::poll();
    const Token token = problem.scoring.batch.token(row);
    Candidates<float> candidates(launch.workspace);
    score_row(problem.scoring, token, row, [&](float score, int32_t column) { candidates.admit(score, column); });
    finish_selection(problem, token, row, write_best(candidates, problem.k, problem.out, row));
  }
  return {};
}

size_t merge_top_k_workspace(const MergeTopKProblem& problem, int /*device*/) {
  return Candidates<float>::bytes_for(int64_t{problem.parts} * problem.candidates);
}

void merge_top_k_row(const MergeTopKProblem& problem, int32_t row, std::byte* workspace) {
  Candidates<float> candidates(workspace);
  for (int32_t part = 0; part < problem.parts; ++part) {
    for (int32_t column = 0; column < problem.candidates; ++column) {
      const int32_t index = problem.indices.row(part, row)[column];
      if (index >= 0) candidates.admit(problem.scores.row(part, row)[column], index);
    }
  }
  problem.out.lengths[row] = write_best(candidates, problem.k, problem.out, row);
}

Status merge_top_k(const MergeTopKProblem& problem, const Launch& launch) {
  for (int32_t row = 0; row < problem.rows; ++row) {
    InterruptScope::poll();
    merge_top_k_row(problem, row, launch.workspace);
  }
  return {};
}

}  // namespace sparsemla::reference
