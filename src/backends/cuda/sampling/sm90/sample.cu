#include "backends/cuda/sampling/sm90/sample.h"

#include <algorithm>

#include "backends/cuda/sampling/kernel.cuh"

namespace sparsemla::gpu::sm90 {
namespace {

struct Target;

// A row that top_k does not cut short is read several times, so it gains more from a tile cache than it loses to a
// cluster.
bool reads_rows_again(const SampleProblem& problem) {
  const bool has_top_k = problem.top_k.values != nullptr || problem.top_k.value > 0;
  const bool greedy = problem.temperature.values == nullptr && problem.temperature.value <= 0.0F;
  return !has_top_k && !greedy && (problem.top_p.values != nullptr || problem.top_p.value < 1.0F);
}

// The largest cluster with which all rows run at once and every warp has about two tiles.
sampling::Plan plan_for(const SampleProblem& problem, const Launch& launch) {
  constexpr int kPairedBytes = 80 << 10;  // Two CTAs fit on an SM, and leave it some L1 cache.
  const DeviceInfo& info = device_info(launch.device);
  const ClusterCounts& fitting = cluster_counts<sampling::sample_kernel<Target, float>>(launch);
  const int useful = std::max(sampling::row_tiles(problem) / (2 * sampling::kWarps - 1), 1);
  int cluster_size = std::min({info.sm_count / problem.rows, useful, kMaxClusterSize});
  while (cluster_size > 1 && fitting[cluster_size] < problem.rows) --cluster_size;
  const bool long_rows = useful > kMaxClusterSize && problem.logits.dtype == DType::kFloat32;
  if (cluster_size <= 1 && long_rows && problem.rows <= 4 * fitting[2] && reads_rows_again(problem)) {
    return {.cluster_size = 2, .shared_bytes = kPairedBytes};
  }
  if (cluster_size == 0) return {};
  return {.cluster_size = cluster_size, .shared_bytes = info.shared_bytes_per_cta};
}

}  // namespace

Status sample(const SampleProblem& problem, const Launch& launch) {
  return sampling::run<Target>(problem, launch, plan_for(problem, launch));
}

}  // namespace sparsemla::gpu::sm90
