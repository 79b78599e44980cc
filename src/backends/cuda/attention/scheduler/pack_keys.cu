#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/primitives/scan.cuh"

namespace sparsemla::gpu::attention {
namespace {

constexpr int kThreads = 512;
constexpr int kThreadPlaces = 4;

__global__ void __launch_bounds__(kThreads, 1)
    pack_kernel(const __grid_constant__ AttentionProblem problem, Range rows, PackedLists lists) {
  __shared__ CtaScan<int32_t, kThreads> scan;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  const int32_t row = rows.begin + static_cast<int32_t>(blockIdx.x);
  const Token token = problem.token(row);
  const GroupKeys group(problem, token, 1);
  const Range places = group.places(problem);

  int32_t length = 0;
  for (int32_t first = places.begin; first < places.end; first += kThreads * kThreadPlaces) {
    int32_t indices[kThreadPlaces];
#pragma unroll
    for (int i = 0; i < kThreadPlaces; ++i) {
      const int32_t place = first + static_cast<int32_t>(threadIdx.x) * kThreadPlaces + i;
      indices[i] = place < places.end ? problem.keys.index_at(row, place) : -1;
    }
    int32_t seen = 0;
#pragma unroll
    for (int32_t& index : indices) {
      if (!problem.keys.entry(token.request, index).valid() || group.seen_by(problem, index) == 0) index = -1;
      seen += index >= 0 ? 1 : 0;
    }
    int32_t all_seen = 0;
    int32_t column = length + scan.exclusive_sum(seen, all_seen);
    length += all_seen;
#pragma unroll
    for (const int32_t index : indices) {
      if (index >= 0) lists.indices.row(row)[column++] = index;
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) lists.lengths[row] = length;
}

}  // namespace

Status pack_visible_keys(const Launch& launch, const AttentionProblem& problem, Range rows, const PackedLists& lists) {
  return launch_kernel<pack_kernel>(launch, {.blocks = rows.size(), .threads = kThreads}, problem, rows, lists);
}

}  // namespace sparsemla::gpu::attention
