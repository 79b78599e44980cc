// A thread for each row walks from its token to the root.
#include "backends/cuda/attention/dispatch.h"
#include "backends/cuda/runtime/launch.cuh"

namespace sparsemla::gpu::attention {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) trace_tree_kernel(const __grid_constant__ TraceTreeProblem problem) {
  const auto row = static_cast<int32_t>(blockIdx.x * kThreads + threadIdx.x);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (row < problem.rows) trace_tree_row(problem, row);
}

}  // namespace

Status trace_tree(const TraceTreeProblem& problem, const Launch& launch) {
  return launch_kernel<trace_tree_kernel>(launch, {dim3(ceil_div(problem.rows, kThreads)), kThreads}, problem);
}

}  // namespace sparsemla::gpu::attention
