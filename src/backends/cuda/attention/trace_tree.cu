// A thread for each row walks from its token to the root.
#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/cache/kernels.h"

namespace sparsemla::gpu::rowwise {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) trace_tree_kernel(const __grid_constant__ TraceTreeProblem problem) {
  const auto row = static_cast<int32_t>(blockIdx.x * kThreads + threadIdx.x);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (row < problem.rows) trace_tree_row(problem, row);
}

}  // namespace

Status trace_tree(const TraceTreeProblem& problem, const Launch& launch) {
  return launch_kernel<trace_tree_kernel>(launch, {dim3(ceil_div(problem.rows, kThreads)), kThreads}, problem);
}

}  // namespace sparsemla::gpu::rowwise
