// Index scores, and selection from them.
#include <algorithm>
#include <numeric>
#include <span>

#include "backends/interruption.h"
#include "backends/reference/candidate_columns.h"
#include "backends/reference/candidates.h"
#include "backends/reference/kernels.h"
#include "backends/reference/vectors.h"
#include "core/limits.h"
#include "core/pools.h"
#include "formats/index_plain.h"

namespace sparsemla::reference {
namespace {

// Keeps the channels apart from their scales, since their products may lie outside the range of f32.
class IndexKey {
 public:
  IndexKey(const CacheView& cache, Entry entry) : cache_(cache), entry_(entry), groups_(cache.layout.groups()) {
    load_segment(cache.row(entry), groups_ > 0 ? cache.layout.quantized : cache.layout.plain, channels_);
  }

  // What `times` leaves out: the entry's scale if it has only one, since that multiplies the score.
  float score_factor() const { return groups_ == 1 ? cache_.group_scale(entry_, 0) : 1.0F; }

  double times(const float* query) const {
    if (groups_ <= 1) return dot(query, channels_, cache_.layout.width());
    const int32_t size = cache_.layout.scales.group_channels;
    double sum = 0.0;
    for (int32_t group = 0, first = 0; group < groups_; ++group, first += size) {
      sum += cache_.group_scale(entry_, group) * dot(query + first, channels_ + first, size);
    }
    return sum;
  }

 private:
  const CacheView& cache_;
  Entry entry_;
  int32_t groups_;
  float channels_[formats::kWidestIndexKey];
};

// Calls `use(score, column)` for each candidate of a row and group, in the order of their columns.
template <class Problem, class Use>
void score_row(const Problem& problem, const CandidateColumns& columns, int32_t group, const Use& use) {
  const ScoringView& scoring = problem.scoring;
  const CacheView& cache = scoring.cache;
  const Token& token = columns.token();
  if (token.is_padding()) return;
  const int32_t width = cache.layout.width();
  const Range heads = problem.options.heads_of(group, scoring.heads);
  float queries[kMaxHeads][formats::kWidestIndexKey];
  for (int32_t head = heads.begin; head < heads.end; ++head) {
    load_floats(scoring.q.row(token.row(), head), formats::query_type(cache.layout), width, queries[head]);
  }
  for (int32_t column = columns.range().begin; column < columns.range().end; ++column) {
    InterruptScope::poll_at(column);
    if (!columns.contains(column)) continue;
    const IndexKey key(cache, cache.logical_entry(token.request.index, column));
    double sum = scoring.overruns(token.request) ? kNaN : 0.0;
    for (int32_t head = heads.begin; head < heads.end; ++head) {
      const double product = key.times(queries[head]);
      const float weight = scoring.weights.data != nullptr ? scoring.weights.row(token.row())[head] : 1.0F;
      sum += weight * (problem.options.relu ? std::max(product, 0.0) : product);
    }
    use(static_cast<float>(key.score_factor() * sum), column);
  }
}

// Calls `use(columns, row, group)` for each row and group. `memory` is for the CandidateColumns.
template <class Problem, class Use>
void for_each_group(const Problem& problem, std::byte* memory, const Use& use) {
  for (int32_t row = 0; row < problem.scoring.rows; ++row) {
    for (int32_t group = 0; group < problem.options.groups; ++group) {
      InterruptScope::poll();
      use(CandidateColumns(problem.scoring, problem.options, row, group, memory), row, group);
    }
  }
}

// Writes the first k indices and scores of a row, and returns how many of them are valid.
int32_t write_chosen(std::span<const Candidates<float>::Candidate> chosen, int32_t k, const SelectionRow& out) {
  const auto count = static_cast<int32_t>(chosen.size());
  for (int32_t place = 0; place < k; ++place) {
    out.indices[place] = place < count ? chosen[place].index : -1;
    if (out.scores != nullptr) out.scores[place] = place < count ? chosen[place].value : -kInfinity;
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

size_t index_scores_workspace(const IndexScoresProblem& problem, int /*device*/) {
  return CandidateColumns::bytes_for(problem.scoring, problem.options);
}

Status index_scores(const IndexScoresProblem& problem, const Launch& launch) {
  for_each_group(problem, launch.workspace, [&](const CandidateColumns& columns, int32_t row, int32_t group) {
    float* out = problem.scores_of(row, group);
    std::fill_n(out, problem.scoring.cache.capacity(), -kInfinity);
    score_row(problem, columns, group, [out](float score, int32_t column) { out[column] = score; });
  });
  return {};
}

void finish_selection(const SelectProblem& problem, const Choice& choice, const Token& token, const SelectionRow& out,
                      int32_t count) {
  if (choice.block == 1 && problem.expand) count = expand_in_place(problem, token, out.indices, count);
  if (choice.block == 1 && problem.to_slots) {
    const CacheView& cache = problem.slots_in;
    for (int32_t place = 0; place < count; ++place) {
      out.indices[place] = cache.slot_of(cache.logical_entry(token.request.index, out.indices[place]));
    }
  }
  std::fill(out.indices + count, out.indices + choice.out.columns, -1);
  *out.length = count;
}

size_t select_workspace(const SelectProblem& problem, int /*device*/) {
  return Candidates<float>::bytes_for(problem.scoring.cache.capacity()) +
         CandidateColumns::bytes_for(problem.scoring, problem.options);
}

Status select(const SelectProblem& problem, const Launch& launch) {
  std::byte* memory = launch.workspace + Candidates<float>::bytes_for(problem.scoring.cache.capacity());
  for_each_group(problem, memory, [&](const CandidateColumns& columns, int32_t row, int32_t group) {
    const auto choose = [&](const Choice& choice) {
      Candidates<float> candidates(launch.workspace);
      score_row(problem, columns, group,
                [&](float score, int32_t column) { candidates.admit_to_block(score, column / choice.block); });
      const SelectionRow out = choice.out.of(row, group);
      const int32_t count = write_chosen(candidates.best_by_index(choice.k, choice.first, choice.last), choice.k, out);
      finish_selection(problem, choice, columns.token(), out, count);
    };
    choose(problem.choice());
    if (problem.wants_entries_too()) choose(problem.entries);
  });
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
  problem.out.lengths[row] = write_chosen(candidates.best_by_index(problem.k), problem.k, problem.out.of(row));
}

Status merge_top_k(const MergeTopKProblem& problem, const Launch& launch) {
  for (int32_t row = 0; row < problem.rows; ++row) {
    InterruptScope::poll();
    merge_top_k_row(problem, row, launch.workspace);
  }
  return {};
}

}  // namespace sparsemla::reference
