// select: the back end's scoring kernel fills the workspace with a chunk of rows, and this kernel selects from it.
#include <algorithm>
#include <cstdint>

#include "backends/cuda/common/batch_search.cuh"
#include "backends/cuda/common/selection/selection.h"
#include "backends/cuda/common/selection/selector.cuh"
#include "core/status_macros.h"

namespace sparsemla::gpu::selection {
namespace {

struct SelectParams {
  SelectProblem problem;
  ScoreTarget scored;
  Divisor expansion;  // Indices a chosen column.
  Plan plan;
};

class SelectionWriter {
 public:
  __device__ SelectionWriter(const SelectParams& params, int32_t row, const Token& token)
      : problem_(params.problem),
        expansion_(params.expansion),
        row_(row),
        request_(token.request.index),
        visible_(token.is_padding() ? 0 : token.visible()) {}

  __device__ void operator()(const RowItems<float>& items, const Kept& kept) const {
    const int32_t width = expansion_.value();
    int32_t* indices = problem_.out.indices.row(row_) + kept.first * width;
    if (width == 1 && !problem_.to_slots) {
#pragma unroll 1
      for (int32_t index = threadIdx.x; index < kept.count; index += kThreads) {
        indices[index] = items.column(kept.item(index));
      }
    } else {
#pragma unroll 1
      for (int32_t place = threadIdx.x; place < kept.count * width; place += kThreads) {
        const int32_t index = expansion_.quotient(place);
        indices[place] = output_index((items.column(kept.item(index)) - index) * width + place);
      }
    }
    if (problem_.out.scores.data == nullptr) return;
    float* scores = problem_.out.scores.row(row_) + kept.first;
#pragma unroll 1
    for (int32_t index = threadIdx.x; index < kept.count; index += kThreads) {
      scores[index] = items.row.data[items.column(kept.item(index))];
    }
  }

  // Writes what follows the chosen columns: the tail, the padding and the length.
  __device__ void finish(int32_t chosen) const {
    const int32_t expanded = chosen * expansion_.value();
    const int32_t tail = problem_.always_select_tail ? expansion_.remainder(visible_) : 0;
    int32_t* rest = problem_.out.indices.row(row_) + expanded;
    if (threadIdx.x == 0) problem_.out.lengths[row_] = expanded + tail;
#pragma unroll 1
    for (int32_t place = threadIdx.x; place < problem_.out.columns - expanded; place += kThreads) {
      rest[place] = place < tail ? output_index(visible_ - tail + place) : -1;
    }
    if (problem_.out.scores.data == nullptr) return;
#pragma unroll 1
    for (int32_t place = chosen + threadIdx.x; place < problem_.k; place += kThreads) {
      problem_.out.scores.row(row_)[place] = -kInfinity;
    }
  }

 private:
  __device__ int32_t output_index(int32_t logical) const {
    const CacheView& cache = problem_.slots_in;
    return problem_.to_slots ? cache.slot_of(cache.logical_entry(request_, logical)) : logical;
  }

  const SelectProblem& problem_;
  const Divisor& expansion_;
  int32_t row_;
  int32_t request_;
  int32_t visible_;
};

__global__ void __launch_bounds__(kThreads, 2) select_kernel(const __grid_constant__ SelectParams params) {
  const ScoringView& scoring = params.problem.scoring;
  const int32_t scored_row = Team::of_cluster().index();
  const int32_t row = params.scored.rows.begin + scored_row;
  // The scoring kernel lets this one start only once all earlier work is done, so its inputs can be read already.
  const Token token = guess_token(scoring.batch, row, scoring.rows);
  const Row<float> scores{params.scored.scores.row(scored_row), scoring.candidates(token)};
  const SelectionWriter writer(params, row, token);
  Selector<uint32_t> selector(params.plan);
  const float* maxima = params.scored.maxima.row(scored_row);
  const int32_t chosen = selector.select(scores, maxima, Order<float>(true), params.problem.k, writer);
  if (selector.finishes_row()) writer.finish(chosen);
}

// The workspace holds the scores of `rows` rows, then their maxima.
struct Chunking {
  int64_t score_stride = 0;
  int64_t maxima_stride = 0;
  int32_t rows = 0;
  Plan plan;

  size_t bytes() const { return static_cast<size_t>(rows * (score_stride + maxima_stride)) * sizeof(float); }
};

constexpr int kLineFloats = 32;

// The scoring kernel takes up to this many rows a pass over the keys.
constexpr int32_t kRowsAPass = 16;

Chunking chunk(const SelectProblem& problem, Target target, int device, bool with_maxima) {
  const int32_t capacity = std::max(problem.scoring.cache.capacity(), 1);
  Chunking chunking{.score_stride = round_up(capacity, kLineFloats),
                    .maxima_stride = with_maxima ? round_up(ceil_div(capacity, kGroupColumns), kLineFloats) : 0,
                    .rows = 1};
  auto most_rows = static_cast<int32_t>(kWorkspaceLimit / chunking.bytes());
  if (most_rows >= kRowsAPass && most_rows < problem.scoring.rows) {
    const int32_t chunks = ceil_div(problem.scoring.rows, most_rows / kRowsAPass * kRowsAPass);
    most_rows = round_up(ceil_div(problem.scoring.rows, chunks), kRowsAPass);
  }
  chunking.rows = std::min(problem.scoring.rows, most_rows);
  const Workload workload{chunking.rows, capacity, problem.k, with_maxima};
  chunking.plan = plan_selection(workload, target, device);
  return chunking;
}

Chunking plan_chunks(const SelectProblem& problem, Target target, int device) {
  const Chunking chunking = chunk(problem, target, device, true);
  return chunking.plan.by_groups ? chunking : chunk(problem, target, device, false);
}

Status run_chunks(const SelectProblem& problem, const Chunking& chunking, ScoreRows score_rows, const Launch& launch) {
  SelectParams params{
      .problem = problem, .expansion = problem.expand ? problem.scoring.kpool : Divisor(), .plan = chunking.plan};
  auto* workspace = reinterpret_cast<float*>(launch.workspace);
  params.scored.scores = {workspace, chunking.score_stride};
  if (chunking.plan.by_groups) params.scored.maxima = {params.scored.scores.row(chunking.rows), chunking.maxima_stride};

  for (int32_t first = 0; first < problem.scoring.rows; first = params.scored.rows.end) {
    params.scored.rows = {first, first + std::min(chunking.rows, problem.scoring.rows - first)};
    SPARSEMLA_TRY(score_rows(problem.scoring, params.scored, launch));
    const Grid grid = grid_for(chunking.plan, params.scored.rows.size());
    SPARSEMLA_TRY(launch_kernel<select_kernel>(launch, grid, params));
  }
  return {};
}

}  // namespace

size_t workspace_size(const SelectProblem& problem, Target target, int device) {
  return plan_chunks(problem, target, device).bytes();
}

Status run(const SelectProblem& problem, Target target, ScoreRows score_rows, const Launch& launch) {
  return run_chunks(problem, plan_chunks(problem, target, launch.device), score_rows, launch);
}

}  // namespace sparsemla::gpu::selection
