// top_k's kernels for one element type. In the order of their launches: the maxima of a long row's groups, the search,
// and for order="value" the sort.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cuda/top_k/plan.h"
#include "backends/cuda/top_k/search.cuh"
#include "backends/cuda/top_k/small_top_k.cuh"
#include "backends/cuda/top_k/sort_top_k.cuh"
#include "backends/cuda/top_k/top_k_rows.cuh"
#include "core/status_macros.h"

namespace sparsemla::gpu::top_k {

template <class T>
struct TopKParams {
  TopKProblem problem;
  int32_t first_row = 0;
  Matrix<T> maxima;  // Optional; row 0 is `first_row`.
  Plan plan;
};

inline constexpr int kMaximaThreads = 256;
inline constexpr int kMaximaLoads = 4;

template <class T>
inline constexpr int kMaximaCtaColumns = kLoadColumns<T>*(kMaximaThreads* kMaximaLoads);

// Elements `first` onward of `data`, with `filler` for those outside `present`.
template <int kCount, class T>
__device__ __forceinline__ Vector<T, kCount> load_or_fill(const T* data, int32_t first, Range present, T filler) {
  if (present.covers({first, first + kCount})) return *reinterpret_cast<const Vector<T, kCount>*>(data);
  Vector<T, kCount> vector;
#pragma unroll
  for (int index = 0; index < kCount; ++index)
    vector.values[index] = present.contains(first + index) ? data[index] : filler;
  return vector;
}

// blockIdx.y is the row.
template <class T>
__global__ void __launch_bounds__(kMaximaThreads) group_maxima_kernel(const __grid_constant__ TopKParams<T> params) {
  constexpr int kGroupLanes = kGroupColumns / kLoadColumns<T>;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const Order<T> order(params.problem.largest);
  const Row<T> row = ShiftedRow<T>(params.problem, params.first_row + blockIdx.y).row;
  const auto cta_first = static_cast<int32_t>(blockIdx.x * kMaximaCtaColumns<T>);
  const Range cta_columns{cta_first, cta_first + kMaximaCtaColumns<T>};
  if (row.columns.intersect(cta_columns).empty()) return;

  const auto first_of = [&](int load) { return cta_first + (load * kMaximaThreads + threadIdx.x) * kLoadColumns<T>; };
  Vector<T, kLoadColumns<T>> vectors[kMaximaLoads];
#pragma unroll
  for (int load = 0; load < kMaximaLoads; ++load) {
    vectors[load] =
        load_or_fill<kLoadColumns<T>>(row.data + first_of(load), first_of(load), row.columns, order.worst());
  }
#pragma unroll
  for (int load = 0; load < kMaximaLoads; ++load) {
    T best = order.best_of(vectors[load].values);
#pragma unroll
    for (int distance = 1; distance < kGroupLanes; distance *= 2) {
      best = order.best_of({best, __shfl_xor_sync(kAllLanes, best, distance)});
    }
    const auto group = static_cast<int32_t>(first_of(load) / kGroupColumns);
    if (threadIdx.x % kGroupLanes == 0 && row.groups().contains(group)) params.maxima.row(blockIdx.y)[group] = best;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) <= 4 ? 2 : 1)
    top_k_kernel(const __grid_constant__ TopKParams<T> params) {
  const TopKProblem& problem = params.problem;
  const int32_t row = params.first_row + Cluster::current().index();
  Selector<typename Order<T>::Key> selector(params.plan);
  pdl_wait_and_launch_dependents();

  const Order<T> order(problem.largest);
  const ShiftedRow<T> input(problem, row);
  const auto write = [&](const RowItems<T>& items, const Kept& kept) {
    const TopKOutput<T> output(problem, row);
    constexpr int kInFlight = 3;
#pragma unroll 1
    for (int32_t first = threadIdx.x; first < kept.count; first += kInFlight * kThreads) {
      TopKResult<T> results[kInFlight];
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) {
        const int32_t column = items.column(kept.item(min(first + step * kThreads, kept.count - 1)));
        results[step] = {items.row.data[column], column - input.shift};
      }
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) {
        if (first + step * kThreads < kept.count) output.store(kept.first + first + step * kThreads, results[step]);
      }
    }
  };
  const int32_t count =
      selector.select(input.row, params.maxima.row(Cluster::current().index()), order, problem.wanted(row), write);
  if (selector.finishes_row()) TopKOutput<T>(problem, row).pad(count, problem.k);
}

template <class T>
Status run_top_k(const TopKProblem& problem, const TopKPlan& plan, const Launch& launch) {
  if constexpr (sizeof(T) <= 4) {
    if (plan.small_k) return run_small_top_k<T>(problem, plan.selection.cluster_size, launch);
  }
  TopKParams<T> params{.problem = problem, .plan = plan.selection};
  if (plan.selection.by_groups) params.maxima = {reinterpret_cast<T*>(launch.workspace), plan.maxima_stride};

  while (params.first_row < problem.rows) {
    const int32_t rows = std::min(plan.chunk_rows, problem.rows - params.first_row);
    if (plan.selection.by_groups) {
      const dim3 blocks(ceil_div(problem.columns + kGroupColumns - 1, kMaximaCtaColumns<T>), rows);
      SPARSEMLA_TRY(launch_kernel<group_maxima_kernel<T>>(launch, {blocks, kMaximaThreads}, params));
    }
    const Grid grid = grid_for(plan.selection, rows);
    SPARSEMLA_TRY(launch_row_clusters<top_k_kernel<T>>(launch, grid, params));
    params.first_row += rows;
  }
  return plan.sort.cluster_size > 0 ? sort_top_k<T>(problem, plan.sort, launch) : Status{};
}

}  // namespace sparsemla::gpu::top_k
