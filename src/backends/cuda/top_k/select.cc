// Plans select: how many rows a launch takes, and which search it runs.
#include <algorithm>

#include "backends/cuda/runtime/device.h"
#include "backends/cuda/top_k/kernels.h"
#include "backends/cuda/top_k/plan.h"

namespace sparsemla::gpu::top_k {
namespace {

// The scoring kernel handles up to this many rows in one pass over the keys.
constexpr int32_t kRowsPerPass = 16;

// More than half of a Hopper SM's shared memory.
constexpr int32_t kOneCtaPerSmBytes = 116 << 10;

// The quick search saves latency. Where CTAs run in many waves, its failures on short rows cost more.
bool suits_quick_search(const SelectProblem& problem, int device) {
  return problem.scoring.rows <= 4 * device_info(device).sm_count &&
         problem.scoring.cache.capacity() - problem.k >= problem.k / 2;
}

Plan fit_to_quick_search(Plan plan, const Workload& workload, const Arch& arch, int device) {
  if (plan.by_groups) plan.shared_bytes = std::max(plan.shared_bytes, kListOffset + kQuickListBytes);
  if (!arch.has_clusters) return plan;

  // Under PDL, CTAs fill an SM two at a time, unless only one fits. With one CTA to an SM, clusters of more than two
  // cannot use all SMs.
  const auto can_spread = [&] {
    return workload.rows * plan.cluster_size <= device_info(device).sm_count / (plan.cluster_size > 2 ? 2 : 1);
  };
  while (plan.cluster_size > 1 && workload.columns <= plan.cluster_size / 2 * kMaxSingleCtaItems)
    plan.cluster_size /= 2;
  if (!can_spread() && plan.cluster_size > 2 && workload.columns <= plan.cluster_size / 2 * kTileItems)
    plan.cluster_size /= 2;
  if (can_spread()) plan.shared_bytes = kOneCtaPerSmBytes;
  return plan;
}

Chunking chunk(const SelectProblem& problem, const Arch& arch, int device, bool with_maxima) {
  const int32_t capacity = std::max(problem.scoring.cache.capacity(), 1);
  Chunking chunking{.score_stride = round_up(capacity, kLineFloats),
                    .maxima_stride = with_maxima ? round_up(ceil_div(capacity, kGroupColumns), kLineFloats) : 0,
                    .rows = 1};
  auto most_rows = static_cast<int32_t>(kWorkspaceLimit / chunking.bytes());
  if (most_rows >= kRowsPerPass && most_rows < problem.scoring.rows) {
    const int32_t chunks = ceil_div(problem.scoring.rows, most_rows / kRowsPerPass * kRowsPerPass);
    most_rows = round_up(ceil_div(problem.scoring.rows, chunks), kRowsPerPass);
  }
  chunking.rows = std::min(problem.scoring.rows, most_rows);
  const Workload workload{chunking.rows, capacity, problem.k, with_maxima};
  chunking.plan = plan_selection(workload, arch, device);
  chunking.tries_quick_search = suits_quick_search(problem, device);
  if (chunking.tries_quick_search) chunking.plan = fit_to_quick_search(chunking.plan, workload, arch, device);
  return chunking;
}

}  // namespace

Chunking plan_chunks(const SelectProblem& problem, const Arch& arch, int device) {
  const Chunking chunking = chunk(problem, arch, device, true);
  return chunking.plan.by_groups ? chunking : chunk(problem, arch, device, false);
}

size_t workspace_size(const SelectProblem& problem, const Arch& arch, int device) {
  return plan_chunks(problem, arch, device).bytes();
}

}  // namespace sparsemla::gpu::top_k
