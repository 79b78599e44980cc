#include "backends/cuda/attention/dispatch_sm90.h"

#include <algorithm>

#include "backends/cuda/attention/dispatch.h"
#include "backends/cuda/attention/steps.h"
#include "backends/cuda/runtime/device.h"
#include "backends/cuda/attention/short/plan.h"
#include "backends/cuda/attention/variants_sm90.h"
#include "core/status_macros.h"

namespace sparsemla::sm90 {
namespace {

using gpu::attention::Params;
using gpu::attention::SoftmaxTotals;
using short_parts::Plan;

constexpr size_t kPartialLineBytes = kValueChannels * sizeof(float) + sizeof(SoftmaxTotals);

size_t partial_lines(const AttentionProblem& problem, const Plan& plan) {
  return static_cast<size_t>(problem.rows) * plan.parts * problem.heads;
}

Params short_params(const AttentionProblem& problem, const Launch& launch, const Plan& plan) {
  auto* values = reinterpret_cast<float*>(launch.workspace);
  auto* totals = reinterpret_cast<SoftmaxTotals*>(values + partial_lines(problem, plan) * kValueChannels);
  return {.problem = problem,
          .partition = {.rows = {0, problem.rows}, .row_slots = plan.parts},
          .partials = {values, totals, problem.heads},
          .heads = Divisor(problem.heads),
          .split_queries = problem.dtype == DType::kFloat16 && problem.keys.cache.layout.plain.channels > 0,
          .requests_per_row = static_cast<float>(problem.batch.requests) / static_cast<float>(problem.rows)};
}

}  // namespace

size_t attention_workspace_size(const AttentionProblem& problem, int device) {
  const auto plan = short_parts::plan_for(problem, gpu::device_info(device).multiprocessors);
  const size_t short_bytes = plan ? partial_lines(problem, *plan) * kPartialLineBytes : 0;
  // Which kernel runs also depends on the caches' addresses, and the size must not.
  return std::max(short_bytes, gpu::attention::workspace_size(problem, device, attention_variants));
}

Status attention(const AttentionProblem& problem, const Launch& launch) {
  const auto plan = short_parts::plan_for(problem, gpu::device_info(launch.device).multiprocessors);
  const bool rows_aligned = problem.keys.cache.rows_aligned() && problem.extra.cache.rows_aligned();
  if (!plan || !rows_aligned) return gpu::attention::run(problem, launch, attention_variants);
  const Params params = short_params(problem, launch, *plan);
  SPARSEMLA_TRY(short_parts::launch_parts(launch, params, *plan));
  return gpu::attention::merge_parts(launch, params, plan->parts);
}

}  // namespace sparsemla::sm90
