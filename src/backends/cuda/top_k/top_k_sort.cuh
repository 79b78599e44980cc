// top_k's last kernel for order="value": sorts each row of the output, which the search has left in the order of
// columns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/ptx/shared_memory.cuh"
#include "backends/cuda/top_k/sort.cuh"
#include "backends/cuda/top_k/top_k_rows.cuh"

namespace sparsemla::gpu::selection {

template <class T>
struct TopKSortStorage {
  SharedSort<TopKResult<T>, TopKOutput<T>> sort;
  TopKResult<T> results[kSortBytes / sizeof(TopKResult<T>)];
};

// The results before the padding.
template <class T>
__device__ uint32_t count_results(const TopKOutput<T>& output, uint32_t k) {
  uint32_t count = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < k && count == first; first += kThreads) {
    count += __syncthreads_count(first + threadIdx.x < k && output.load(first + threadIdx.x).column >= 0);
  }
  return count;
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) <= 4 ? 2 : 1)
    sort_top_k_kernel(const __grid_constant__ TopKProblem problem) {
  constexpr int kOwn = kOwnResults<TopKResult<T>>;
  auto& shared = pinned_shared_storage<TopKSortStorage<T>>();
  const Cluster team = Cluster::current();
  const TopKOutput<T> output(problem, team.index());
  const auto k = static_cast<uint32_t>(problem.k);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (k > kOwn * kThreads) return sort_in_place(output, count_results(output, k));

  TopKResult<T> own[kOwn] = {};
#pragma unroll
  for (uint32_t step = 0; step < kOwn; ++step) {
    if (step * kThreads + threadIdx.x < k) own[step] = output.load(step * kThreads + threadIdx.x);
  }
  bool padded = false;
#pragma unroll
  for (uint32_t step = 0; step < kOwn; ++step) {
    if (step * kThreads + threadIdx.x < k) shared.results[step * kThreads + threadIdx.x] = own[step];
    padded |= own[step].column < 0;
  }
  const uint32_t count = __syncthreads_or(padded) != 0 ? count_results(output, k) : k;
  team.sync_shared();  // All have read the row before any writes to it.
  shared.sort.run(shared.results, count, team, output);
}

template <class T>
Status sort_top_k(const TopKProblem& problem, int team_size, const Launch& launch) {
  const int result_bytes = shared_sort_bytes(problem.k, sizeof(TopKResult<T>));
  if (result_bytes == 0) team_size = 1;
  const int shared_bytes = static_cast<int>(offsetof(TopKSortStorage<T>, results)) + result_bytes;
  const Grid grid{dim3(problem.rows * team_size), kThreads, shared_bytes, team_size};
  return launch_row_clusters<sort_top_k_kernel<T>>(launch, grid, problem);
}

}  // namespace sparsemla::gpu::selection
