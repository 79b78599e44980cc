// Lists the token groups that the wide kernel takes, and the rows that are left to their usual kernel.
#include "backends/cuda/attention/sharing/sharing.h"
#include "backends/cuda/primitives/scan.cuh"

namespace sparsemla::gpu::attention {
namespace {

constexpr int kThreads = 512;

__device__ bool goes_to_wide_kernel(const SharingParams& params, const SharingRow& row) {
  if (row.request < 0 || !params.dequantizes()) return row.request >= 0;
  const CopiedRequest copied = params.copied[row.request];
  return copied.slots > 0 && copied.spoiled == 0;
}

// A thread takes one row for one of the two kernels. The last rows come first: they see the most keys, so the smallest
// items end the launch.
__global__ void __launch_bounds__(kThreads)
    list_work_kernel(const __grid_constant__ SharingParams params, const __grid_constant__ WorkPartition wide,
                     const __grid_constant__ WorkPartition apart) {
  __shared__ CtaScan<int32_t, kThreads> scans[3];
  const bool is_wide = blockIdx.y == 0;
  const WorkPartition& partition = is_wide ? wide : apart;
  const auto thread = static_cast<int32_t>(threadIdx.x);
  const int32_t own_row = params.rows.end - 1 - static_cast<int32_t>(blockIdx.x) * kThreads - thread;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  int32_t counted = 0;
  int32_t counted_before = 0;
  bool has_item = false;
#pragma unroll 8
  for (int32_t row = params.rows.end - 1 - thread; row >= params.rows.begin; row -= kThreads) {
    const SharingRow other = params.sharing_rows[row];
    const bool is_item = goes_to_wide_kernel(params, other) ? is_wide && other.tokens > 0 : !is_wide;
    counted += is_item ? 1 : 0;
    counted_before += is_item && row > own_row ? 1 : 0;
    has_item |= is_item && row == own_row;
  }
  int32_t items = 0;
  int32_t before = 0;
  int32_t in_cta = 0;
  scans[0].exclusive_sum(counted, items);
  scans[1].exclusive_sum(counted_before, before);
  const int32_t rank = before + scans[2].exclusive_sum(has_item ? 1 : 0, in_cta);
  if (blockIdx.x == 0) partition.end_lists(items, thread, kThreads);
  if (!has_item) return;

  const SharingRow own = params.sharing_rows[own_row];
  if (is_wide && params.dequantizes()) params.groups[own_row].first_slot = params.copied[own.request].first_slot;
  const int32_t tiles = ceil_div(is_wide ? params.groups[own_row].union_length : own.length, partition.tile_keys);
  partition.list_item({.first_row = own_row, .tokens = is_wide ? own.tokens : 1, .share = {0, tiles}}, rank, items);
}

}  // namespace

Status list_work(const Launch& launch, const SharingParams& params, const WorkPartition& wide,
                 const WorkPartition& apart) {
  const Grid grid{dim3(ceil_div(params.rows.size(), kThreads), 2), kThreads};
  return launch_kernel<list_work_kernel>(launch, grid, params, wide, apart);
}

}  // namespace sparsemla::gpu::attention
