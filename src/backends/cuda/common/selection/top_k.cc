#include <algorithm>

#include "backends/cuda/common/selection/selection.h"
#include "backends/cuda/common/selection/top_k_plan.h"

namespace sparsemla::gpu::selection {
namespace {

// One more launch takes as long as this many items of one thread block.
constexpr int64_t kMaximaLaunchCost = 8192;
constexpr int32_t kMaxGridRows = 65535;

}  // namespace

TopKPlan plan_top_k(const TopKProblem& problem, Target target, int device) {
  const int element_bytes = size_of(problem.x.dtype);
  // A misaligned row touches one more group.
  const int64_t stride = round_up(ceil_div(problem.columns, kGroupColumns) + 1, 32);
  const auto fitting_rows = static_cast<int32_t>(kWorkspaceLimit / (stride * element_bytes));
  const int key_bytes = std::max(element_bytes, 4);
  const int sort_bytes = problem.order == TopKOrder::kValue ? shared_sort_bytes(problem.k, 2 * key_bytes) : 0;
  const Workload workload{problem.rows, problem.columns, problem.k, key_bytes, sort_bytes, kMaximaLaunchCost};
  const Plan plan = plan_selection(workload, target, device);
  if (!plan.by_groups) return {plan, problem.rows};
  return {plan, std::min({problem.rows, fitting_rows, kMaxGridRows}), stride};
}

size_t workspace_size(const TopKProblem& problem, Target target, int device) {
  const TopKPlan plan = plan_top_k(problem, target, device);
  return static_cast<size_t>(plan.chunk_rows * plan.maxima_stride * size_of(problem.x.dtype));
}

Status run(const TopKProblem& problem, Target target, const Launch& launch) {
  const TopKPlan plan = plan_top_k(problem, target, launch.device);
  const bool integers = problem.x.dtype == DType::kInt32 || problem.x.dtype == DType::kInt64;
  return integers ? run_top_k_integers(problem, plan, launch) : run_top_k_floats(problem, plan, launch);
}

}  // namespace sparsemla::gpu::selection
