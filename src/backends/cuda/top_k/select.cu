// select: the back end's scoring kernel fills the workspace with a chunk of rows, and this kernel selects from it.
#include <algorithm>
#include <cstdint>

#include "backends/cuda/index_scores/target.cuh"
#include "backends/cuda/primitives/request_lookup.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/top_k/chunks.h"
#include "backends/cuda/top_k/kernels.h"
#include "backends/cuda/top_k/quick_search.cuh"
#include "backends/cuda/top_k/search.cuh"
#include "core/status_macros.h"

namespace sparsemla::gpu::top_k {
namespace {

struct SelectParams {
  SelectProblem problem;
  ScoreChunk chunk;
  Divisor expansion;  // Output indices for each chosen column.
  Plan plan;
  bool columns_only = false;  // A row that has k results gets only their columns and its length.
  bool discards_scores = false;
};

// What writing a row's results takes. The search is short of registers, so it keeps this in shared memory.
struct RowOutput {
  int32_t row;
  int32_t request;
  int32_t visible;
  int32_t columns;
  const float* scores;
  const float* maxima;
};

class SelectionWriter {
 public:
  __device__ SelectionWriter(const SelectParams& params, const RowOutput& output)
      : problem_(params.problem),
        expansion_(params.expansion),
        row_(output.row),
        request_(output.request),
        visible_(output.visible),
        row_scores_(output.scores) {}

  // `kept` is a Kept, or like one.
  template <class Items, class List>
  __device__ void operator()(const Items& items, const List& kept) const {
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
      scores[index] = row_scores_[items.column(kept.item(index))];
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
  const float* row_scores_;
};

// Short rows make a large chunk. It has a CTA for each row instead of a cluster.
__device__ __forceinline__ bool has_clusters_for(int32_t rows) {
  return rows * Cluster::current().size <= static_cast<int32_t>(gridDim.x);
}

// A row of the chunk, as its cluster finds it.
struct ScoredRow {
  Cluster cluster;
  int32_t index;  // In the batch.
  Token token;
  Row<float> scores;
  const float* maxima;  // Null if the row has none.
  bool exists;

  // The scoring kernel triggers its PDL dependents only after its own PDL wait, so the batch can be read before ours.
  __device__ explicit ScoredRow(const SelectParams& params) : cluster(Cluster::current()) {
    const ScoringView& scoring = params.problem.scoring;
    const ScoreTarget target = load_target(params.chunk);
    if (params.chunk.planned != nullptr && !has_clusters_for(target.rows.size())) cluster = {};
    const int32_t in_chunk = cluster.index();
    exists = params.chunk.planned == nullptr || in_chunk < target.rows.size();
    if (!exists) return;
    index = target.rows.begin + in_chunk;
    token = guess_token(scoring.batch, index, scoring.rows);
    scores = {target.scores.row(in_chunk), scoring.candidates(token)};
    maxima = scores.columns.size() > params.chunk.most_without_maxima ? target.maxima.row(in_chunk) : nullptr;
    if (scores.columns.size() <= max(kMaxSingleCtaItems, params.chunk.most_unscored)) cluster.size = 1;
  }

  __device__ RowOutput output() const {
    return {index, token.request.index, token.is_padding() ? 0 : token.visible(), scores.columns.size(), scores.data,
            maxima};
  }

  // It may be read after a barrier.
  __device__ const RowOutput& shared_output() const {
    __shared__ RowOutput shared;
    if (threadIdx.x == 0) shared = output();
    return shared;
  }
};

// Up to this many results of a CTA are stored directly by the threads that found them. More are staged in shared memory
// first, so that the stores are coalesced.
constexpr int32_t kMaxScattered = 1280;

template <bool kHasMaxima>
__device__ __forceinline__ bool select_quickly(const SelectParams& params, const ScoredRow& row,
                                               const RowOutput& output, QuickSearch& search, QuickStorage& shared) {
  const SelectProblem& problem = params.problem;
  int32_t* indices = pinned(problem.out.indices.row(row.index));
  return search.select<kHasMaxima>(row.scores, row.maxima, [&](const auto& span, const Choice& choice) {
    if (params.columns_only && choice.count <= kMaxScattered) [[likely]] {
      int32_t* next = indices + choice.first + choice.before;
      choice.items.for_each([&](uint32_t item) { *next++ = span.column(item); });
      if (row.cluster.is_last() && threadIdx.x == kThreads - 1) problem.out.lengths[output.row] = problem.k;
    } else {
      const SelectionWriter writer(params, output);
      writer(span, choice.list_in(reinterpret_cast<uint16_t*>(shared.tile())));
      if (row.cluster.is_last()) writer.finish(problem.k);
    }
  });
}

// For SelectionWriter: an item is its own column.
struct Columns {
  __device__ static int32_t column(int32_t item) { return item; }
};

// For SelectionWriter: all of some consecutive items.
struct Run {
  int32_t first;
  int32_t count;
  int32_t first_item;

  __device__ int32_t item(int32_t index) const { return first_item + index; }
};

// By one CTA. Writes the row with all columns that are `ranked`, and the first `spare` of those that are `unranked`.
// Returns how many of these there are.
template <class Ranked, class Unranked>
__device__ __forceinline__ int32_t write_columns(const SelectParams& params, const ScoredRow& row, int32_t spare,
                                                 const Ranked& is_ranked, const Unranked& is_unranked) {
  const Selector<uint32_t> selector(params.plan, {});
  const SelectionWriter writer(params, row.output());
  const Range columns = row.scores.columns;
  auto* offsets = reinterpret_cast<uint16_t*>(selector.spare_memory());
  int32_t written = 0;
  int32_t added = 0;
#pragma unroll 1
  for (int32_t first = columns.begin; first < columns.end; first += kThreads) {
    const int32_t column = first + threadIdx.x;
    const bool unranked = column < columns.end && is_unranked(column);
    int32_t count = 0;
    const bool has_room = added + selector.scan().exclusive_sum(unranked, count) < spare;
    const bool kept = unranked ? has_room : column < columns.end && is_ranked(column);
    added = min(added + count, spare);
    __syncthreads();
    const int32_t position = selector.scan().exclusive_sum(kept, count);
    if (kept) offsets[position] = threadIdx.x;
    __syncthreads();
    writer(Columns(), Kept{written, count, first, offsets});
    written += count;
  }
  return added;
}

// By one CTA.
template <class Test>
__device__ __forceinline__ bool any_column(Range columns, const Test& test) {
  bool found = false;
#pragma unroll 1
  for (int32_t column = columns.begin + threadIdx.x; column < columns.end; column += kThreads) found |= test(column);
  return __syncthreads_or(found) != 0;
}

// By one CTA, for a row with fewer than k scores to rank by: writes it again with all of those, and with its first
// `spare` candidates whose scores are NaN or -inf. Returns how many of these there are.
__device__ __forceinline__ int32_t add_unranked(const SelectParams& params, int32_t spare) {
  const ScoredRow row(params);
  const auto is_ranked = [&](int32_t column) { return row.scores.data[column] > -kInfinity; };
  const auto is_unranked = [&](int32_t column) {
    return !is_ranked(column) && params.problem.scoring.is_candidate(row.token, column);
  };
  // Most such rows just have holes.
  return any_column(row.scores.columns, is_unranked) ? write_columns(params, row, spare, is_ranked, is_unranked) : 0;
}

// Frees its shared memory for other uses.
__device__ __forceinline__ void close_quick_search() {
  __syncthreads();
  if (threadIdx.x == 0) shared_storage<QuickStorage>().close();
  __syncthreads();
}

// By one CTA, for a row of at most k columns, which has no scores.
__device__ __forceinline__ void select_all(const SelectParams& params, const ScoredRow& row) {
  const ScoringView& scoring = params.problem.scoring;
  const Range columns = row.scores.columns;
  const SelectionWriter writer(params, row.output());
  const Divisor& page_size = scoring.cache.page_size;
  const Range pages =
      columns.empty() ? Range{} : Range{page_size.quotient(columns.begin), page_size.quotient(columns.end - 1) + 1};
  const bool has_gaps = scoring.tree.given() || any_column(pages, [&](int32_t page) {
                          return scoring.cache.page_at(row.token.request.index, page) < 0;
                        });
  pdl_wait_and_launch_dependents();
  if (!has_gaps) [[likely]] {
    writer(Columns(), Run{0, columns.size(), columns.begin});
    return writer.finish(columns.size());
  }
  close_quick_search();
  const auto is_candidate = [&](int32_t column) { return scoring.is_candidate(row.token, column); };
  writer.finish(write_columns(
      params, row, columns.size(), [](int32_t) { return false; }, is_candidate));
}

// It looks the row up again, so that the quick search need not keep it in registers.
template <bool kHasMaxima>
__device__ __forceinline__ void select_any_row(const SelectParams& params, LinearBinner guess) {
  const ScoredRow row(params);
  const RowOutput& output = row.shared_output();
  Selector<uint32_t> selector(params.plan, row.cluster);
  const auto sink = [&](const RowItems<float>& items, const Kept& kept) {
    SelectionWriter(params, output)(items, kept);
  };
  const float* maxima = kHasMaxima ? row.maxima : nullptr;
  const int32_t k = params.problem.k;
  __syncthreads();
  int32_t chosen = selector.select(row.scores, maxima, Order<float>(true), k, sink, guess);
  if (selector.idle()) return;
  if (selector.total() < min(k, output.columns)) [[unlikely]] {
    selector.cluster().sync();
    if (selector.finishes_row()) chosen += add_unranked(params, k - chosen);
  }
  if (selector.finishes_row()) SelectionWriter(params, output).finish(chosen);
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
__device__ __forceinline__ void discard_scores(const ScoredRow& row, const RowOutput& output) {
  const Range slice = slice_of_items(row.scores.columns.end, row.cluster);
  if (slice.size() > kMaxDiscarded) return;
  discard_lines(output.scores, slice);
  if (!kHasMaxima || output.maxima == nullptr) return;
  discard_lines(output.maxima, slice_of_items(row.scores.columns.end / kGroupColumns, row.cluster));
}

// kPlanned is for a chunk that was planned on the device, and kHasMaxima for one that may have any.
template <bool kHasMaxima, bool kPlanned>
__global__ void __launch_bounds__(kThreads, 2) select_kernel(const __grid_constant__ SelectParams params) {
  if constexpr (kPlanned) {
    ptx::pdl_launch_dependents();
    const Cluster launched = Cluster::current();
    const int32_t rows = load_target(params.chunk).rows.size();
    const int32_t first_row = launched.index() * (has_clusters_for(rows) ? 1 : launched.size);
    if (__all_sync(kAllLanes, first_row >= rows)) return leave_early();
  } else {
    __builtin_assume(params.chunk.planned == nullptr);
  }
  auto& shared = pinned_shared_storage<QuickStorage>();
  if (threadIdx.x == 0) shared.open();
  __syncwarp();
  Cluster::current().announce_start();
  const ScoredRow row(params);
  Cluster::current().await_start();
  if (!row.exists || row.cluster.rank >= row.cluster.size) return;
  if (__all_sync(kAllLanes, row.scores.columns.size() <= params.chunk.most_unscored)) [[unlikely]]
    return select_all(params, row);

  const RowOutput& output = row.shared_output();
  QuickSearch search(row.cluster, params.problem.k, shared);
  // The vote tells nvcc 13.0 that the branch is warp-uniform.
  if (__all_sync(kAllLanes, select_quickly<kHasMaxima>(params, row, output, search, shared))) [[likely]] {
    if (params.discards_scores) discard_scores<kHasMaxima>(row, output);
    return;
  }
  close_quick_search();
  select_any_row<kHasMaxima>(params, search.guess_to_pass_on());
}

// Fewer bytes of scores are written back in less time than discarding them takes.
constexpr size_t kMinDiscardedBytes = 8 << 20;

SelectParams params_for(const SelectProblem& problem, const SelectPlan& plan, const Launch& launch) {
  SelectParams params{
      .problem = problem, .expansion = problem.expand ? problem.scoring.kpool : Divisor(), .plan = plan.search};
  params.chunk.most_unscored = plan.space.most_unscored;
  params.chunk.most_without_maxima = plan.space.most_without_maxima;
  params.columns_only = !problem.expand && !problem.to_slots && problem.out.scores.data == nullptr;
  params.discards_scores = problem.out.scores.data == nullptr && plan.workspace_bytes >= kMinDiscardedBytes &&
                           reinterpret_cast<uintptr_t>(launch.workspace) % (kLineFloats * sizeof(float)) == 0;
  return params;
}

Status run_one_chunk(SelectParams params, const SelectPlan& plan, const Arch& arch, const Launch& launch) {
  constexpr int32_t kMostHeldRows = 512;
  const ScoringView& scoring = params.problem.scoring;
  const int32_t capacity = scoring.cache.capacity();
  params.chunk.target = plan.space.target(reinterpret_cast<float*>(launch.workspace), {0, scoring.rows}, capacity);
  params.chunk.holds_in_l2 =
      params.discards_scores && scoring.rows <= kMostHeldRows && capacity <= plan.search.cluster_size * kMaxDiscarded;
  SPARSEMLA_TRY(arch.score_rows(scoring, params.chunk, launch));
  const Grid grid = grid_for(plan.search, scoring.rows);
  return plan.search.by_groups ? launch_row_clusters<select_kernel<true, false>>(launch, grid, params)
                               : launch_row_clusters<select_kernel<false, false>>(launch, grid, params);
}

Status run_series(SelectParams params, const SelectPlan& plan, const ChunkSeries& series, const Arch& arch,
                  const Launch& launch) {
  const ScoringView& scoring = params.problem.scoring;
  Plan search = plan.search;
  while (search.cluster_size > 1 && cluster_counts<select_kernel<true, true>>(launch)[search.cluster_size] == 0)
    search.cluster_size /= 2;
  SPARSEMLA_TRY(plan_chunks(scoring, plan.space, series, launch));
  for (int32_t index = 0; index < series.launches(); ++index) {
    params.chunk.target.rows = {0, series.most_rows(index)};
    params.chunk.planned = reinterpret_cast<const ScoreTarget*>(launch.workspace) + index;
    params.chunk.follows_plan = index == 0;
    SPARSEMLA_TRY(arch.score_rows(scoring, params.chunk, launch));
    params.chunk.follows_plan = false;
    const Grid grid =
        grid_for(search, std::max(plan.full_rows, ceil_div(series.most_rows(index), search.cluster_size)));
    SPARSEMLA_TRY((launch_kernel<select_kernel<true, true>>(launch, grid, params)));
  }
  return {};
}

}  // namespace

Status run(const SelectProblem& problem, const Arch& arch, const Launch& launch) {
  const SelectPlan plan = plan_select(problem, arch, launch.device);
  const SelectParams params = params_for(problem, plan, launch);
  const int32_t rows = problem.scoring.rows;
  if (plan.full_rows == rows) return run_one_chunk(params, plan, arch, launch);
  const int64_t series_rows = int64_t{plan.full_rows} * kMostPlannedChunks;
  for (ChunkSeries series{{}, plan.full_rows, 2 * device_info(launch.device).sm_count}; series.rows.end < rows;) {
    series.rows = {series.rows.end, static_cast<int32_t>(std::min<int64_t>(series.rows.end + series_rows, rows))};
    SPARSEMLA_TRY(run_series(params, plan, series, arch, launch));
  }
  return {};
}

}  // namespace sparsemla::gpu::top_k
