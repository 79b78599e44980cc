#include "backends/cuda/top_k/top_k_kernels.cuh"

namespace sparsemla::gpu::top_k {

Status run_top_k_integers(const TopKProblem& problem, const TopKPlan& plan, const Launch& launch) {
  if (problem.x.dtype == DType::kInt64) return run_top_k<int64_t>(problem, plan, launch);
  return run_top_k<int32_t>(problem, plan, launch);
}

}  // namespace sparsemla::gpu::top_k
