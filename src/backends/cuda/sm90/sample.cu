#include "backends/cuda/sm90/sample.h"

#include <algorithm>
#include <atomic>

#include "backends/cuda/common/sampling/run.cuh"

namespace sparsemla::sm90 {
namespace {

namespace sampling = gpu::sampling;

struct Target;

// How many teams of a size run at once when each block has a multiprocessor to itself.
int teams_that_fit(int device, int team_size) {
  static std::atomic<int> known[gpu::kMaxDevices][gpu::kMaxTeamSize + 1] = {};  // One more than the count.
  std::atomic<int>& entry = known[device][team_size];
  if (entry.load(std::memory_order_relaxed) == 0) {
    const gpu::Grid grid = {.blocks = dim3(team_size),
                            .threads = sampling::kThreads,
                            .shared_bytes = gpu::device_info(device).shared_bytes_per_block,
                            .cluster_blocks = team_size};
    entry.store(1 + gpu::clusters_that_fit<sampling::sample_kernel<Target, float>>(device, grid),
                std::memory_order_relaxed);
  }
  return entry.load(std::memory_order_relaxed) - 1;
}

// A row that top_k does not cut short is read several times, so it gains more from a stash than it loses to a team.
bool reads_rows_again(const SampleProblem& problem) {
  const bool has_top_k = problem.top_k.values != nullptr || problem.top_k.value > 0;
  const bool greedy = problem.temperature.values == nullptr && problem.temperature.value <= 0.0F;
  return !has_top_k && !greedy && (problem.top_p.values != nullptr || problem.top_p.value < 1.0F);
}

// The largest team with which all rows run at once and every warp has about two tiles.
sampling::Plan plan_for(const SampleProblem& problem, int device) {
  constexpr int kPairedBytes = 80 << 10;  // Two blocks fit on a multiprocessor, and leave it some L1 cache.
  const gpu::DeviceInfo& info = gpu::device_info(device);
  const int useful = std::clamp(sampling::row_tiles(problem) / (2 * sampling::kWarps - 1), 1, gpu::kMaxTeamSize);
  int team_size = std::min(info.multiprocessors / problem.rows, useful);
  while (team_size > 1 && teams_that_fit(device, team_size) < problem.rows) --team_size;
  const bool long_rows = useful > gpu::kMaxTeamSize / 2 && problem.logits.dtype == DType::kFloat32;
  if (team_size <= 1 && long_rows && problem.rows <= 2 * info.multiprocessors && reads_rows_again(problem)) {
    return {.team_size = 2, .shared_bytes = kPairedBytes};
  }
  if (team_size == 0) return {};
  return {.team_size = team_size, .shared_bytes = info.shared_bytes_per_block};
}

}  // namespace

Status sample(const SampleProblem& problem, const Launch& launch) {
  return sampling::run<Target>(problem, launch, plan_for(problem, launch.device));
}

}  // namespace sparsemla::sm90
