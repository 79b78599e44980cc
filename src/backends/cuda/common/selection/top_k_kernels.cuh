// top_k for one element type. Long rows are first reduced to the best value of each group, in one pass over memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cuda/common/selection/selector.cuh"
#include "backends/cuda/common/selection/sort.cuh"
#include "backends/cuda/common/selection/top_k_plan.h"
#include "core/status_macros.h"

namespace sparsemla::gpu::selection {

template <class T>
struct TopKParams {
  TopKProblem problem;
  int32_t first_row = 0;
  Matrix<T> maxima;  // Optional; row 0 is `first_row`.
  Plan plan;
};

// A row of the input with its columns renumbered, so that groups are aligned in memory.
template <class T>
struct ShiftedRow {
  Row<T> row;
  int32_t shift;

  __device__ ShiftedRow(const TopKProblem& problem, int32_t index) {
    const T* data = reinterpret_cast<const T*>(problem.x.row(index));
    const Range columns = problem.bounds.of(index, problem.columns);
    shift = static_cast<int32_t>(reinterpret_cast<uintptr_t>(data) / sizeof(T) % kGroupColumns);
    row = {data - shift, {columns.begin + shift, columns.end + shift}};
  }
};

inline constexpr int kMaximaThreads = 256;
inline constexpr int kMaximaLoads = 4;

template <class T>
inline constexpr int kLoadColumns = 16 / sizeof(T);

template <class T>
inline constexpr int kMaximaBlockColumns = kMaximaThreads* kMaximaLoads* kLoadColumns<T>;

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
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const Order<T> order(params.problem.largest);
  const Row<T> row = ShiftedRow<T>(params.problem, params.first_row + blockIdx.y).row;
  const auto block_first = static_cast<int32_t>(blockIdx.x * kMaximaBlockColumns<T>);
  const Range block_columns{block_first, block_first + kMaximaBlockColumns<T>};
  if (row.columns.intersect(block_columns).empty()) return;

  const auto first_of = [&](int load) { return block_first + (load * kMaximaThreads + threadIdx.x) * kLoadColumns<T>; };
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
struct alignas(8) TopKEntry {
  T value;
  int32_t column;
};

template <class T>
class TopKOutput {
 public:
  __device__ TopKOutput(const TopKProblem& problem, int32_t row)
      : order_(problem.largest),
        values_(reinterpret_cast<T*>(problem.out_values.row(row))),
        indices_(problem.out_indices.row(row)),
        wide_indices_(problem.out_indices.dtype == DType::kInt64) {}

  __device__ TopKEntry<T> load(uint32_t place) const {
    return {values_[place], reinterpret_cast<const int32_t*>(indices_)[wide_indices_ ? 2 * place : place]};
  }

  __device__ void store(uint32_t place, const TopKEntry<T>& entry) const {
    values_[place] = entry.value;
    if (wide_indices_) {
      reinterpret_cast<int64_t*>(indices_)[place] = entry.column;
    } else {
      reinterpret_cast<int32_t*>(indices_)[place] = entry.column;
    }
  }

  __device__ bool precedes(const TopKEntry<T>& a, const TopKEntry<T>& b) const {
    return a.value == b.value ? a.column < b.column : order_.beats(a.value, b.value);
  }

 private:
  Order<T> order_;
  T* values_;
  std::byte* indices_;
  bool wide_indices_;
};

template <class T>
using TopKSorter = Sorter<TopKEntry<T>, TopKOutput<T>>;

template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1) top_k_kernel(const __grid_constant__ TopKParams<T> params) {
  const TopKProblem& problem = params.problem;
  const int32_t row = params.first_row + team_index();
  Selector selector(params.plan);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const Order<T> order(problem.largest);
  const ShiftedRow<T> input(problem, row);
  const bool sorts = problem.order == TopKOrder::kValue;
  const auto write = [&](const RowItems<T>& items, const Kept& kept) {
    const TopKOutput<T> output(problem, row);
    const TopKSorter<T> sorter(output, selector.sort_memory());
#pragma unroll 1
    for (int32_t index = threadIdx.x; index < kept.count; index += blockDim.x) {
      const int32_t column = items.column(kept.item(index));
      sorter.add(selector.team(), kept.first + index, {items.data[column], column - input.shift});
    }
  };
  const int32_t count = selector.select(
      input.row, params.maxima.row(team_index()), order, problem.wanted(row), [] {}, write);
  if (selector.retired()) return;

  const TopKOutput<T> output(problem, row);
  if (sorts) TopKSorter<T>(output, selector.sort_memory()).finish(selector.team(), count);
  if (!selector.finishes_row()) return;
#pragma unroll 1
  for (uint32_t place = count + threadIdx.x; place < problem.k; place += blockDim.x) {
    output.store(place, {order.worst(), -1});
  }
}

template <class T>
Status run_top_k(const TopKProblem& problem, const TopKPlan& plan, const Launch& launch) {
  TopKParams<T> params{.problem = problem, .plan = plan.selection};
  if (plan.selection.by_groups) params.maxima = {reinterpret_cast<T*>(launch.workspace), plan.maxima_stride};

  while (params.first_row < problem.rows) {
    const int32_t rows = std::min(plan.chunk_rows, problem.rows - params.first_row);
    if (plan.selection.by_groups) {
      const dim3 blocks(ceil_div(problem.columns + kGroupColumns - 1, kMaximaBlockColumns<T>), rows);
      SPARSEMLA_TRY(launch_kernel<group_maxima_kernel<T>>(launch, {blocks, kMaximaThreads}, params));
    }
    const Grid grid = grid_for(plan.selection, rows);
    SPARSEMLA_TRY(launch_kernel<top_k_kernel<T>>(launch, grid, params));
    params.first_row += rows;
  }
  return {};
}

}  // namespace sparsemla::gpu::selection
