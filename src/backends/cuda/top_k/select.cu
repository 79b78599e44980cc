// select: the back end's scoring kernel fills the workspace with a chunk of rows, and this kernel selects from it.
#include <algorithm>
#include <cstdint>

#include "backends/cuda/index_scores/target.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/top_k/chunks.h"
#include "backends/cuda/top_k/kernels.h"
#include "backends/cuda/top_k/quick_search.cuh"
#include "backends/cuda/top_k/scored_row.cuh"
#include "backends/cuda/top_k/search.cuh"
#include "core/status_macros.h"

namespace sparsemla::gpu::top_k {
namespace {

// The RowOutput of the row that the CTA works on.
__device__ __forceinline__ RowOutput& shared_output() {
  __shared__ RowOutput shared;
  return shared;
}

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
    // Where requests' rows overlap, the scores may be any, and more may be ranked than the maxima showed.
    count = min(count, params.problem.k - written);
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
  const ScoredRow row(params, shared_output());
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
  const RowOutput& output = shared_output();
  const ScoredRow row(params, output);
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

// For all threads. Returns false if the chunk's rows did not fit, and so were not scored.
__device__ __forceinline__ bool find_packed_scores(const SelectParams& params, ScoredRow& row) {
  const ScoringView& scoring = params.problem.scoring;
  const ScoreSpace& space = params.chunk.space;
  const auto [all, before] = packed_floats_by_cta<kThreads>(scoring, space, {0, scoring.rows}, {0, row.index});
  row.find_scores(space, space.packed_target(params.chunk.target.scores.data, scoring, row.token.request,
                                             {row.index, row.index + 1}, before));
  return __all_sync(kAllLanes, all <= space.floats);
}

// Short rows make a large planned chunk. It has a CTA for each row instead of a cluster.
__device__ __forceinline__ bool has_clusters_for(int32_t rows) {
  return rows * Cluster::current().size <= static_cast<int32_t>(gridDim.x);
}

// Whether the host knows where a row's scores lie, or a kernel has planned it, or the rows are packed.
enum class Placement { kFixed, kPlanned, kPacked };

// kHasMaxima is for a chunk that may have any.
template <bool kHasMaxima, Placement kPlacement>
__global__ void __launch_bounds__(kThreads, 2) select_kernel(const __grid_constant__ SelectParams params) {
  if constexpr (kPlacement != Placement::kFixed) ptx::pdl_launch_dependents();
  const ScoreTarget target = kPlacement == Placement::kPlanned ? load_target(params.chunk) : params.chunk.target;
  Cluster cluster = Cluster::current();
  if constexpr (kPlacement == Placement::kPlanned) {
    const bool has_clusters = has_clusters_for(target.rows.size());
    if (__all_sync(kAllLanes, cluster.index() * (has_clusters ? 1 : cluster.size) >= target.rows.size()))
      return leave_early();
    if (!has_clusters) cluster = {};
  }
  auto& shared = pinned_shared_storage<QuickStorage>();
  if (threadIdx.x == 0) shared.open();
  __syncwarp();
  Cluster::current().announce_start();
  ScoredRow row(params, target.rows.begin + cluster.index(), cluster);
  Cluster::current().await_start();
  if (kPlacement == Placement::kPlanned && row.index >= target.rows.end) return;
  if (row.cluster.rank >= row.cluster.size) return;
  if (__all_sync(kAllLanes, !row.needs_scores(params.chunk.space))) [[unlikely]]
    return select_all(params, row);
  if constexpr (kPlacement == Placement::kPacked) {
    if (!find_packed_scores(params, row)) return leave_early();
  } else {
    row.find_scores(params.chunk.space, target);
  }
  if (threadIdx.x == 0) shared_output() = row.output();
  QuickSearch search(row.cluster, params.problem.k, shared);
  // The vote tells nvcc 13.0 that the branch is warp-uniform.
  if (__all_sync(kAllLanes, select_quickly<kHasMaxima>(params, row, shared_output(), search, shared))) [[likely]] {
    if (params.discards_scores) discard_scores<kHasMaxima>(row, shared_output());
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
  params.chunk.space = plan.space;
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
  return plan.search.by_groups ? launch_row_clusters<select_kernel<true, Placement::kFixed>>(launch, grid, params)
                               : launch_row_clusters<select_kernel<false, Placement::kFixed>>(launch, grid, params);
}

Status run_packed(SelectParams params, const Arch& arch, const Launch& launch) {
  const ScoringView& scoring = params.problem.scoring;
  params.chunk.packed = true;
  params.chunk.target = {{0, scoring.rows}, {reinterpret_cast<float*>(launch.workspace)}};
  SPARSEMLA_TRY(arch.score_rows(scoring, params.chunk, launch));
  const Grid grid = grid_for(params.plan, scoring.rows);
  SPARSEMLA_TRY((launch_row_clusters<select_kernel<true, Placement::kPacked>>(launch, grid, params)));
  return arch.select_overflow(params, launch);
}

Status run_series(SelectParams params, const SelectPlan& plan, const ChunkSeries& series, const Arch& arch,
                  const Launch& launch) {
  const ScoringView& scoring = params.problem.scoring;
  Plan search = plan.search;
  while (search.cluster_size > 1 &&
         cluster_counts<select_kernel<true, Placement::kPlanned>>(launch)[search.cluster_size] == 0)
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
    SPARSEMLA_TRY((launch_kernel<select_kernel<true, Placement::kPlanned>>(launch, grid, params)));
  }
  return {};
}

}  // namespace

Status run(const SelectProblem& problem, const Arch& arch, const Launch& launch) {
  const SelectPlan plan = plan_select(problem, arch, launch.device);
  const SelectParams params = params_for(problem, plan, launch);
  const int32_t rows = problem.scoring.rows;
  if (plan.packed) return run_packed(params, arch, launch);
  if (plan.full_rows == rows) return run_one_chunk(params, plan, arch, launch);
  const int64_t series_rows = int64_t{plan.full_rows} * kMostPlannedChunks;
  for (ChunkSeries series{{}, plan.full_rows, 2 * device_info(launch.device).sm_count}; series.rows.end < rows;) {
    series.rows = {series.rows.end, static_cast<int32_t>(std::min<int64_t>(series.rows.end + series_rows, rows))};
    SPARSEMLA_TRY(run_series(params, plan, series, arch, launch));
  }
  return {};
}

}  // namespace sparsemla::gpu::top_k
