#include "backends/cuda/top_k/top_k_kernels.cuh"

namespace sparsemla::gpu::top_k {

Status run_top_k_floats(const TopKProblem& problem, const TopKPlan& plan, const Launch& launch) {
  switch (problem.x.dtype) {
    case DType::kBFloat16: return run_top_k<__nv_bfloat16>(problem, plan, launch);
    case DType::kFloat16: return run_top_k<__half>(problem, plan, launch);
    default: return run_top_k<float>(problem, plan, launch);
  }
}

}  // namespace sparsemla::gpu::top_k
