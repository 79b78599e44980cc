// Sorts the rows of top_k's output, which the search has left in the order of columns. One kernel sorts runs that fit
// in shared memory, and another merges them. Both are stable, and padding has the worst key, so it stays at the end.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "backends/cuda/ptx/shared_memory.cuh"
#include "backends/cuda/top_k/plan.h"
#include "backends/cuda/top_k/sort.cuh"
#include "backends/cuda/top_k/top_k_rows.cuh"
#include "core/status_macros.h"

namespace sparsemla::gpu::top_k {

// The results of a launch's rows, in the output or in the workspace.
struct ResultRows {
  FlatRows values;
  FlatRows indices;
  int32_t first_row = 0;
};

struct SortParams {
  ResultRows from;
  ResultRows to;  // For the sort of runs it may be the same.
  uint32_t k = 0;
  uint32_t run_length = 0;  // In `from`. The last run may be shorter.
  bool largest = true;

  __device__ uint32_t length_of(uint32_t run) const { return min(run_length, k - run * run_length); }

  // A row's results from the start of a run on.
  template <class T>
  __device__ TopKOutput<T> open(const ResultRows& rows, int32_t row, uint32_t run) const {
    return TopKOutput<T>(rows.values, rows.indices, rows.first_row + row, largest).starting_at(run * run_length);
  }
};

template <class T>
struct SortRunStorage {
  SharedSort<TopKResult<T>, TopKOutput<T>> sort;
  TopKResult<T> results[max_run_length(sizeof(T))];
};

// The results before the padding.
template <class T>
__device__ uint32_t count_results(const TopKResult<T>* results, uint32_t length) {
  uint32_t count = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < length && count == first; first += kThreads) {
    count += __syncthreads_count(first + threadIdx.x < length && results[first + threadIdx.x].column >= 0);
  }
  return count;
}

// Each row has a cluster along x, and blockIdx.y is the run.
template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) <= 4 ? 2 : 1)
    sort_runs_kernel(const __grid_constant__ SortParams params) {
  constexpr int kOwn = kOwnResults<TopKResult<T>>;
  static_assert(kOwn * kThreads == max_run_length(sizeof(T)));
  auto& shared = pinned_shared_storage<SortRunStorage<T>>();
  const Cluster cluster = Cluster::current();
  const TopKOutput<T> from = params.open<T>(params.from, cluster.index(), blockIdx.y);
  const TopKOutput<T> to = params.open<T>(params.to, cluster.index(), blockIdx.y);
  const uint32_t length = params.length_of(blockIdx.y);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  TopKResult<T> own[kOwn] = {};
#pragma unroll
  for (uint32_t step = 0; step < kOwn; ++step) {
    if (step * kThreads + threadIdx.x < length) own[step] = from.load(step * kThreads + threadIdx.x);
  }
  bool padded = false;
#pragma unroll
  for (uint32_t step = 0; step < kOwn; ++step) {
    if (step * kThreads + threadIdx.x < length) shared.results[step * kThreads + threadIdx.x] = own[step];
    padded |= own[step].column < 0;
  }
  const uint32_t count = __syncthreads_or(padded) != 0 ? count_results(shared.results, length) : length;
  cluster.sync_shared();  // All have read the run before any writes to it.
  if (count < length && cluster.rank == 0) to.pad(count, length);
  shared.sort.run(shared.results, count, cluster, to);
}

// Each step of a binary search in global memory waits for L2, so the first steps read a copy of evenly spaced keys.
inline constexpr uint32_t kRunPivots = kThreads / kMergeWays;

__device__ __forceinline__ uint32_t pivot_stride(uint32_t length) { return ceil_div(length, kRunPivots); }

// The number of a sorted run's keys that are `ahead`. Pivot p is the last key of stride p, or else of the run.
template <class T, class Key, class Ahead>
__device__ __forceinline__ uint32_t count_ahead(const TopKOutput<T>& run, uint32_t length, const Key* pivots,
                                                const Ahead& ahead) {
  uint32_t strides = 0;
#pragma unroll
  for (uint32_t step = kRunPivots / 2; step > 0; step /= 2) strides += ahead(pivots[strides + step - 1]) ? step : 0;
  uint32_t low = min(strides * pivot_stride(length), length);
  uint32_t high = min(low + pivot_stride(length), length);
  while (low < high) {
    const uint32_t middle = (low + high) / 2;
    if (ahead(run.key_at(middle))) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Merges each kMergeWays runs into one. A thread takes one result, and adds to its position in its own run the number
// of results that precede it in the others. blockIdx.y is the run and blockIdx.z the row.
template <class T>
__global__ void __launch_bounds__(kThreads) merge_runs_kernel(const __grid_constant__ SortParams params) {
  using Key = typename TopKOutput<T>::Key;
  auto& pivots = shared_storage<Key[kMergeWays][kRunPivots]>();
  const uint32_t own_way = blockIdx.y % kMergeWays;
  const uint32_t first_run = blockIdx.y - own_way;
  const uint32_t ways = min(gridDim.y - first_run, uint32_t{kMergeWays});
  const TopKOutput<T> from = params.open<T>(params.from, blockIdx.z, first_run);
  const TopKOutput<T> to = params.open<T>(params.to, blockIdx.z, first_run);
  const auto run_of = [&](uint32_t way) { return from.starting_at(way * params.run_length); };
  uint32_t position = blockIdx.x * kThreads + threadIdx.x;
  const bool present = position < params.length_of(blockIdx.y);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  const TopKResult<T> result = run_of(own_way).load(present ? position : 0);
  if (const uint32_t way = threadIdx.x / kRunPivots; way < ways && way != own_way) {
    const uint32_t pivot = threadIdx.x % kRunPivots;
    const uint32_t length = params.length_of(first_run + way);
    pivots[way][pivot] = run_of(way).key_at(min((pivot + 1) * pivot_stride(length), length) - 1);
  }
  __syncthreads();
  if (!present) return;

  const Key key = from.key(result);
#pragma unroll 1
  for (uint32_t way = 0; way < ways; ++way) {
    // An earlier run wins ties, so all of it precedes the worst key.
    const bool earlier = way < own_way;
    const uint32_t length = params.length_of(first_run + way);
    const Key behind = earlier ? key - 1 : key;
    if (earlier && key == 0) {
      position += length;
    } else if (way != own_way) {
      position += count_ahead(run_of(way), length, pivots[way], [behind](Key other) { return other > behind; });
    }
  }
  to.store(position, result);
}

// The merges alternate between the workspace and the output, so the runs start where the last merge ends in the output.
template <class T>
Status sort_top_k(const TopKProblem& problem, const SortPlan& plan, const Launch& launch) {
  auto* workspace = reinterpret_cast<std::byte*>(launch.workspace);
  const ResultRows spare{
      .values = {.data = workspace, .dtype = problem.x.dtype, .strides = {plan.row_bytes}},
      .indices = {.data = workspace + plan.indices_offset, .dtype = DType::kInt32, .strides = {plan.row_bytes}}};
  const auto k = static_cast<uint32_t>(problem.k);
  const auto shared_bytes =
      static_cast<int>(offsetof(SortRunStorage<T>, results) + plan.run_length * sizeof(TopKResult<T>));

  for (int32_t first_row = 0; first_row < problem.rows; first_row += plan.chunk_rows) {
    const int32_t rows = std::min(plan.chunk_rows, problem.rows - first_row);
    const ResultRows output{problem.out_values, problem.out_indices, first_row};
    const auto after = [&](int merges) { return (plan.merges - merges) % 2 == 0 ? output : spare; };
    SortParams params{output, after(0), k, static_cast<uint32_t>(plan.run_length), problem.largest};
    const dim3 sorters(rows * plan.cluster_size, ceil_div(k, params.run_length));
    SPARSEMLA_TRY(
        launch_row_clusters<sort_runs_kernel<T>>(launch, {sorters, kThreads, shared_bytes, plan.cluster_size}, params));
    for (int merge = 0; merge < plan.merges; ++merge, params.run_length *= kMergeWays) {
      params.from = std::exchange(params.to, after(merge + 1));
      const dim3 mergers(ceil_div(params.run_length, uint32_t{kThreads}), ceil_div(k, params.run_length), rows);
      const Grid grid{mergers, kThreads, kThreads * sizeof(typename TopKOutput<T>::Key)};
      SPARSEMLA_TRY(launch_kernel<merge_runs_kernel<T>>(launch, grid, params));
    }
  }
  return {};
}

}  // namespace sparsemla::gpu::top_k
