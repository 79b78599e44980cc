// A row of select: where its scores lie, and how its results are written.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/request_lookup.cuh"
#include "backends/cuda/top_k/chunks.h"
#include "backends/cuda/top_k/items.cuh"

namespace sparsemla::gpu::top_k {

// What writing a row's results takes. The search is short of registers, so it keeps this in shared memory.
struct RowOutput {
  int32_t row;
  int32_t request;
  int32_t visible;
  int32_t columns;
  const float* scores;
  const float* maxima;
  bool alone;  // Whether one CTA has the row, even if the launch has clusters.
};

// For kWriters consecutive threads: a CTA or a warp.
template <int kWriters = kThreads>
class SelectionWriter {
 public:
  __device__ SelectionWriter(const SelectParams& params, const RowOutput& output, uint32_t thread = threadIdx.x)
      : problem_(params.problem),
        expansion_(params.expansion),
        row_(output.row),
        request_(output.request),
        visible_(output.visible),
        row_scores_(output.scores),
        thread_(thread) {}

  // `kept` is a Kept, or like one.
  template <class Items, class List>
  __device__ void operator()(const Items& items, const List& kept) const {
    const int32_t width = expansion_.value();
    int32_t* indices = problem_.out.indices.row(row_) + kept.first * width;
    if (width == 1 && !problem_.to_slots) {
#pragma unroll 1
      for (int32_t index = thread_; index < kept.count; index += kWriters) {
        indices[index] = items.column(kept.item(index));
      }
    } else {
#pragma unroll 1
      for (int32_t position = thread_; position < kept.count * width; position += kWriters) {
        const int32_t index = expansion_.quotient(position);
        indices[position] = output_index((items.column(kept.item(index)) - index) * width + position);
      }
    }
    if (problem_.out.scores.data == nullptr) return;
    float* scores = problem_.out.scores.row(row_) + kept.first;
#pragma unroll 1
    for (int32_t index = thread_; index < kept.count; index += kWriters) {
      scores[index] = row_scores_[items.column(kept.item(index))];
    }
  }

  // Where the chosen columns may be put for `expand_in_place`: each in the first of its outputs.
  __device__ int32_t* first_output() const { return problem_.out.indices.row(row_); }
  __device__ uint32_t outputs_per_column() const { return expansion_.value(); }

  __device__ void expand_in_place(int32_t chosen) const {
    constexpr int kInFlight = 8;
    const int32_t width = expansion_.value();
#pragma unroll 1
    for (int32_t first = thread_; first < chosen; first += kInFlight * kWriters) {
      const auto in_flight = [&](const auto& visit) {
#pragma unroll
        for (int step = 0; step < kInFlight; ++step) visit(step, min(first + step * kWriters, last_of(first, chosen)));
      };
      int32_t columns[kInFlight];
      in_flight([&](int step, int32_t index) { columns[step] = first_output()[index * width]; });
#pragma unroll 1
      for (int32_t member = 0; member < width; ++member) {
        int32_t outputs[kInFlight];
        in_flight([&](int step, int32_t) { outputs[step] = output_index(columns[step] * width + member); });
        in_flight([&](int step, int32_t index) { first_output()[index * width + member] = outputs[step]; });
      }
      if (problem_.out.scores.data == nullptr) continue;
      in_flight([&](int step, int32_t index) { problem_.out.scores.row(row_)[index] = row_scores_[columns[step]]; });
    }
  }

  // Writes what follows the chosen columns: the tail, the padding and the length.
  __device__ void finish(int32_t chosen) const {
    const int32_t expanded = chosen * expansion_.value();
    const int32_t tail = problem_.always_select_tail ? expansion_.remainder(visible_) : 0;
    int32_t* rest = problem_.out.indices.row(row_) + expanded;
    if (thread_ == 0) problem_.out.lengths[row_] = expanded + tail;
#pragma unroll 1
    for (int32_t position = thread_; position < problem_.out.columns - expanded; position += kWriters) {
      rest[position] = position < tail ? output_index(visible_ - tail + position) : -1;
    }
    if (problem_.out.scores.data == nullptr) return;
#pragma unroll 1
    for (int32_t position = chosen + thread_; position < problem_.k; position += kWriters) {
      problem_.out.scores.row(row_)[position] = -kInfinity;
    }
  }

 private:
  // The last of this thread's results, which are kWriters apart.
  __device__ static int32_t last_of(int32_t own, int32_t count) {
    return own + (count - 1 - own) / kWriters * kWriters;
  }

  __device__ int32_t output_index(int32_t logical) const {
    const CacheView& cache = problem_.slots_in;
    return problem_.to_slots ? cache.slot_of(cache.logical_entry(request_, logical)) : logical;
  }

  const SelectProblem& problem_;
  const Divisor& expansion_;
  int32_t row_;
  int32_t request_;
  int32_t visible_;
  const float* row_scores_;
  uint32_t thread_;
};

// A row of the batch, as its cluster finds it.
struct ScoredRow {
  Cluster cluster;
  int32_t index;
  Token token;
  Row<float> scores;
  const float* maxima = nullptr;  // Null if the row has none.

  // The scoring kernel triggers its PDL dependents only after its own PDL wait, so the batch can be read before ours.
  __device__ ScoredRow(const SelectParams& params, int32_t row, Cluster launched = {}) : cluster(launched), index(row) {
    const ScoringView& scoring = params.problem.scoring;
    token = guess_token(scoring.batch, index, scoring.rows);
    scores.columns = scoring.candidates(token);
    if (scores.columns.size() <= max(kMaxSingleCtaItems, params.chunk.space.most_unscored)) cluster.size = 1;
  }

  // Looks a row up again.
  __device__ ScoredRow(const SelectParams& params, const RowOutput& output)
      : ScoredRow(params, output.row, output.alone ? Cluster{} : Cluster::current()) {
    scores.data = output.scores;
    maxima = output.maxima;
  }

  __device__ bool needs_scores(const ScoreSpace& space) const { return scores.columns.size() > space.most_unscored; }

  __device__ void find_scores(const ScoreSpace& space, const ScoreTarget& target) {
    scores.data = target.scores.row(index - target.rows.begin);
    if (scores.columns.size() > space.most_without_maxima) maxima = target.maxima.row(index - target.rows.begin);
  }

  __device__ RowOutput output() const {
    return {index,  token.request.index, token.is_padding() ? 0 : token.visible(), scores.columns.size(), scores.data,
            maxima, cluster.alone()};
  }
};

}  // namespace sparsemla::gpu::top_k
