#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/primitives/scan.cuh"

namespace sparsemla::gpu::attention {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kLeastThreads = 160;  // One for each CTA group, on today's cards.

// Where each row fits a slightly longer stretch, it gets one to itself: no partials then pay for a few idle CTA groups.
// Returns the stretch to use. A thread has at most one row.
__device__ int64_t try_whole_rows(const WorkPartition& partition, int32_t thread, int64_t stretch) {
  const int64_t longer = stretch + stretch / 16;
  PlannedRow* row = thread < partition.rows.size() ? &partition.planned_rows[partition.rows.begin + thread] : nullptr;
  if (__syncthreads_or(row != nullptr && partition.cost_of(*row) > longer)) return stretch;
  if (row != nullptr) row->start = thread * longer;
  return longer;
}

__global__ void __launch_bounds__(kMostThreads) plan_kernel(const __grid_constant__ Params params) {
  __shared__ CtaScan<int64_t, kMostThreads> scan;
  const WorkPartition& partition = params.partition;
  const auto thread = static_cast<int32_t>(threadIdx.x);
  const auto threads = static_cast<int32_t>(blockDim.x);
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  int64_t total_cost = 0;
  for (int32_t first = partition.rows.begin; first < partition.rows.end; first += threads) {
    const int32_t row = first + thread;
    PlannedRow planned = row < partition.rows.end ? partition.measure(params.problem, row) : PlannedRow{};
    if (first > partition.rows.begin) __syncthreads();
    int64_t cost = 0;
    planned.start = total_cost + scan.exclusive_sum(partition.cost_of(planned), cost, threads / kWarpSize);
    total_cost += cost;
    if (row < partition.rows.end) partition.planned_rows[row] = planned;
  }
  int64_t stretch = partition.stretch_for(total_cost);
  if (partition.rows.size() <= min(partition.cta_groups, threads)) stretch = try_whole_rows(partition, thread, stretch);
  for (int32_t row = partition.rows.begin + thread; row < partition.rows.end; row += threads) {
    partition.place_row(partition.planned_rows[row], stretch);
  }
  __syncthreads();
  for (int32_t cta_group = thread; cta_group < partition.cta_groups; cta_group += threads) {
    partition.planned_cta_groups[cta_group] = partition.place_cta_group(cta_group, stretch);
  }
}

}  // namespace

Status plan_work(const Launch& launch, const Params& params) {
  const int threads = clamp_to(round_up(params.partition.rows.size(), kWarpSize), kLeastThreads, kMostThreads);
  return launch_kernel<plan_kernel>(launch, {.blocks = 1, .threads = threads}, params);
}

}  // namespace sparsemla::gpu::attention
