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

// The largest team with which all rows run at once and every warp has a few tiles.
sampling::Plan plan_for(const SampleProblem& problem, int device) {
  const gpu::DeviceInfo& info = gpu::device_info(device);
  if (problem.rows > info.multiprocessors) return {.guesses = true};
  const int useful = sampling::row_tiles(problem) / (2 * sampling::kWarps);
  int team_size = std::clamp(std::min(info.multiprocessors / problem.rows, useful), 1, 8);
  while (team_size > 1 && teams_that_fit(device, team_size) < problem.rows) --team_size;
  return {.team_size = team_size, .shared_bytes = info.shared_bytes_per_block, .guesses = team_size == 1};
}

}  // namespace

Status sample(const SampleProblem& problem, const Launch& launch) {
  return sampling::run<Target>(problem, launch, plan_for(problem, launch.device));
}

}  // namespace sparsemla::sm90
