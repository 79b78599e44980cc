// select: the back end's scoring kernel fills the workspace with a chunk of rows, and this kernel selects from it.
#include <algorithm>
#include <cstdint>

#include "backends/cuda/primitives/request_lookup.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/top_k/kernels.h"
#include "backends/cuda/top_k/plan.h"
#include "backends/cuda/top_k/quick_search.cuh"
#include "backends/cuda/top_k/search.cuh"
#include "core/status_macros.h"

namespace sparsemla::gpu::top_k {
namespace {

struct SelectParams {
  SelectProblem problem;
  ScoreTarget scored;
  Divisor expansion;  // Output indices for each chosen column.
  Plan plan;
  bool columns_only = false;  // A row that has k results gets only their columns and its length.
  bool discards_scores = false;
};

class SelectionWriter {
 public:
  __device__ SelectionWriter(const SelectParams& params, int32_t row, const Token& token)
      : problem_(params.problem),
        expansion_(params.expansion),
        row_(row),
        request_(token.request.index),
        visible_(token.is_padding() ? 0 : token.visible()) {}

  template <class Items>
  __device__ void operator()(const Items& items, const float* row_scores, const Kept& kept) const {
    const int32_t width = expansion_.value();
    int32_t* indices = problem_.out.indices.row(row_) + kept.first * width;
    if (width == 1 && !problem_.to_slots) {
#pragma unroll 1
      for (int32_t index = threadIdx.x; index < kept.count; index += kThreads) {
        indices[index] = items.column(kept.item(index));
      }
    } else {
#pragma unroll 1
      for (int32_t position = threadIdx.x; position < kept.count * width; position += kThreads) {
        const int32_t index = expansion_.quotient(position);
        indices[position] = output_index((items.column(kept.item(index)) - index) * width + position);
      }
    }
    if (problem_.out.scores.data == nullptr) return;
    float* scores = problem_.out.scores.row(row_) + kept.first;
#pragma unroll 1
    for (int32_t index = threadIdx.x; index < kept.count; index += kThreads) {
      scores[index] = row_scores[items.column(kept.item(index))];
    }
  }

  // Writes what follows the chosen columns: the tail, the padding and the length.
  __device__ void finish(int32_t chosen) const {
    const int32_t expanded = chosen * expansion_.value();
    const int32_t tail = problem_.always_select_tail ? expansion_.remainder(visible_) : 0;
    int32_t* rest = problem_.out.indices.row(row_) + expanded;
    if (threadIdx.x == 0) problem_.out.lengths[row_] = expanded + tail;
#pragma unroll 1
    for (int32_t position = threadIdx.x; position < problem_.out.columns - expanded; position += kThreads) {
      rest[position] = position < tail ? output_index(visible_ - tail + position) : -1;
    }
    if (problem_.out.scores.data == nullptr) return;
#pragma unroll 1
    for (int32_t position = chosen + threadIdx.x; position < problem_.k; position += kThreads) {
      problem_.out.scores.row(row_)[position] = -kInfinity;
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

// A row of the chunk, as its cluster finds it.
struct ScoredRow {
  Cluster cluster;
  int32_t index;  // In the batch.
  Token token;
  Row<float> scores;
  const float* maxima;

  // The scoring kernel triggers its PDL dependents only after its own PDL wait, so the batch can be read before ours.
  __device__ explicit ScoredRow(const SelectParams& params) : cluster(Cluster::current()) {
    const ScoringView& scoring = params.problem.scoring;
    const int32_t in_chunk = cluster.index();
    index = params.scored.rows.begin + in_chunk;
    token = guess_token(scoring.batch, index, scoring.rows);
    scores = {params.scored.scores.row(in_chunk), scoring.candidates(token)};
    maxima = params.scored.maxima.row(in_chunk);
    if (scores.columns.size() <= kMaxSingleCtaItems) cluster.size = 1;
  }
};

// Up to this many results of a CTA are stored directly by the threads that found them. More are staged in shared memory
// first, so that the stores are coalesced.
constexpr int32_t kMaxScattered = 1280;

template <bool kHasMaxima>
__device__ __forceinline__ bool select_quickly(const SelectParams& params, const ScoredRow& row, QuickSearch& search,
                                               QuickStorage& shared) {
  const SelectProblem& problem = params.problem;
  const SelectionWriter writer(params, row.index, row.token);
  int32_t* indices = pinned(problem.out.indices.row(row.index));
  return search.select<kHasMaxima>(row.scores, row.maxima, [&](const auto& span, const Choice& choice) {
    if (params.columns_only && choice.count <= kMaxScattered) [[likely]] {
      int32_t* next = indices + choice.first + choice.before;
      choice.items.for_each([&](uint32_t item) { *next++ = span.column(item); });
      if (row.cluster.is_last() && threadIdx.x == kThreads - 1) problem.out.lengths[row.index] = problem.k;
    } else {
      writer(span, row.scores.data, choice.list_in(reinterpret_cast<uint16_t*>(shared.tile())));
      if (row.cluster.is_last()) writer.finish(problem.k);
    }
  });
}

// For SelectionWriter: an item is its own column.
struct Columns {
  __device__ static int32_t column(int32_t item) { return item; }
};

// By one CTA, for a row with fewer than k scores to rank by: writes it again with all of those, and with its first
// `spare` candidates whose scores are NaN or -inf. Returns how many of these there are.
__device__ __forceinline__ int32_t add_unranked(const SelectParams& params, int32_t spare,
                                                const Selector<uint32_t>& selector) {
  const ScoredRow row(params);
  const Range columns = row.scores.columns;
  const auto is_ranked = [&](int32_t column) { return column < columns.end && row.scores.data[column] > -kInfinity; };
  const auto is_unranked = [&](int32_t column) {
    return column < columns.end && !is_ranked(column) && params.problem.scoring.is_candidate(row.token, column);
  };
  // Most such rows just have holes.
  bool has_unranked = false;
#pragma unroll 1
  for (int32_t column = columns.begin + threadIdx.x; column < columns.end; column += kThreads) {
    has_unranked |= is_unranked(column);
  }
  if (__syncthreads_or(has_unranked) == 0) return 0;

  const SelectionWriter writer(params, row.index, row.token);
  auto* offsets = reinterpret_cast<uint16_t*>(selector.spare_memory());
  int32_t written = 0;
  int32_t added = 0;
#pragma unroll 1
  for (int32_t first = columns.begin; first < columns.end; first += kThreads) {
    const bool unranked = is_unranked(first + threadIdx.x);
    int32_t count = 0;
    const bool has_room = added + selector.scan().exclusive_sum(unranked, count) < spare;
    const bool kept = unranked ? has_room : is_ranked(first + threadIdx.x);
    added = min(added + count, spare);
    __syncthreads();
    const int32_t position = selector.scan().exclusive_sum(kept, count);
    if (kept) offsets[position] = threadIdx.x;
    __syncthreads();
    writer(Columns(), row.scores.data, Kept{written, count, first, offsets});
    written += count;
  }
  return added;
}

// It looks the row up again, so that the quick search need not keep it in registers.
template <bool kHasMaxima>
__device__ __forceinline__ void select_any_row(const SelectParams& params, LinearBinner guess) {
  const ScoredRow row(params);
  const SelectionWriter writer(params, row.index, row.token);
  Selector<uint32_t> selector(params.plan, row.cluster);
  const auto sink = [&](const RowItems<float>& items, const Kept& kept) { writer(items, row.scores.data, kept); };
  const float* maxima = kHasMaxima ? row.maxima : nullptr;
  const int32_t k = params.problem.k;
  int32_t chosen = selector.select(row.scores, maxima, Order<float>(true), k, sink, guess);
  if (selector.idle()) return;
  if (selector.total() < min(k, row.scores.columns.size())) [[unlikely]] {
    selector.cluster().sync();
    if (selector.finishes_row()) chosen += add_unranked(params, k - chosen, selector);
  }
  if (selector.finishes_row()) writer.finish(chosen);
}

// On a longer slice of a row, discarding would take more time than it saves.
constexpr int32_t kMaxDiscarded = 2 * kTileItems;

__device__ __forceinline__ void discard_lines([[maybe_unused]] const float* row, [[maybe_unused]] Range slice) {
#if __CUDA_ARCH__ >= 900
#pragma unroll 1
  for (int32_t line = threadIdx.x; line < slice.size() / kLineFloats; line += kThreads) {
    ptx::discard_l2_line(row + slice.begin + line * kLineFloats);
  }
#endif
}

// Keeps L2 from writing dead scores back to memory while later kernels read. For a cluster that has ranked its
// threshold bin, after which none of its CTAs reads a score or a maximum.
template <bool kHasMaxima>
__device__ __forceinline__ void discard_scores(const SelectParams& params, const ScoredRow& row) {
  const Range slice = slice_of_items(row.scores.columns.end, row.cluster);
  if (slice.size() > kMaxDiscarded) return;
  discard_lines(row.scores.data, slice);
  if (!kHasMaxima) return;
  discard_lines(params.scored.maxima.row(Cluster::current().index()),
                slice_of_items(row.scores.columns.end / kGroupColumns, row.cluster));
}

__global__ void __launch_bounds__(kThreads, 2) select_kernel(const __grid_constant__ SelectParams params) {
  select_any_row<true>(params, {});
}

template <bool kHasMaxima>
__global__ void __launch_bounds__(kThreads, 2) quick_select_kernel(const __grid_constant__ SelectParams params) {
  auto& shared = pinned_shared_storage<QuickStorage>();
  if (threadIdx.x == 0) shared.open();
  __syncwarp();
  Cluster::current().announce_start();
  const ScoredRow row(params);
  Cluster::current().await_start();
  if (row.cluster.rank >= row.cluster.size) return;

  QuickSearch search(row.cluster, params.problem.k, shared);
  // The vote tells nvcc 13.0 that the branch is warp-uniform.
  if (__all_sync(kAllLanes, select_quickly<kHasMaxima>(params, row, search, shared))) [[likely]] {
    if (params.discards_scores) discard_scores<kHasMaxima>(params, row);
    return;
  }
  __syncthreads();
  if (threadIdx.x == 0) shared.close();
  __syncthreads();
  select_any_row<kHasMaxima>(params, search.guess_to_pass_on());
}

Status launch_search(const Chunking& chunking, const SelectParams& params, const Launch& launch) {
  const Grid grid = grid_for(chunking.plan, params.scored.rows.size());
  if (!chunking.tries_quick_search) return launch_row_clusters<select_kernel>(launch, grid, params);
  if (chunking.plan.by_groups) return launch_row_clusters<quick_select_kernel<true>>(launch, grid, params);
  return launch_row_clusters<quick_select_kernel<false>>(launch, grid, params);
}

// Fewer bytes of scores are written back in less time than discarding them takes.
constexpr size_t kMinDiscardedBytes = 8 << 20;

Status run_chunks(const SelectProblem& problem, const Chunking& chunking, ScoreRows score_rows, const Launch& launch) {
  SelectParams params{
      .problem = problem, .expansion = problem.expand ? problem.scoring.kpool : Divisor(), .plan = chunking.plan};
  auto* workspace = reinterpret_cast<float*>(launch.workspace);
  params.scored.scores = {workspace, chunking.score_stride};
  if (chunking.plan.by_groups) params.scored.maxima = {params.scored.scores.row(chunking.rows), chunking.maxima_stride};
  params.columns_only = !problem.expand && !problem.to_slots && problem.out.scores.data == nullptr;
  params.discards_scores = problem.out.scores.data == nullptr && chunking.bytes() >= kMinDiscardedBytes &&
                           reinterpret_cast<uintptr_t>(workspace) % (kLineFloats * sizeof(float)) == 0;
  params.scored.holds_in_l2 = params.discards_scores && chunking.tries_quick_search &&
                              chunking.score_stride <= chunking.plan.cluster_size * kMaxDiscarded;

  for (int32_t first = 0; first < problem.scoring.rows; first = params.scored.rows.end) {
    params.scored.rows = {first, first + std::min(chunking.rows, problem.scoring.rows - first)};
    SPARSEMLA_TRY(score_rows(problem.scoring, params.scored, launch));
    SPARSEMLA_TRY(launch_search(chunking, params, launch));
  }
  return {};
}

}  // namespace

Status run(const SelectProblem& problem, const Arch& arch, const Launch& launch) {
  return run_chunks(problem, plan_chunks(problem, arch, launch.device), arch.score_rows, launch);
}

}  // namespace sparsemla::gpu::top_k
