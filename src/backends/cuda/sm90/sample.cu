#include "backends/cuda/sm90/sample.h"

#include <bit>

#include "backends/cuda/common/sampling/run.cuh"

namespace sparsemla::sm90 {
namespace {

struct Target;

// A row gets as many multiprocessors as the batch leaves it, while every warp still has a tile.
gpu::sampling::Plan plan_for(const SampleProblem& problem, const gpu::DeviceInfo& device) {
  const int fair_share = device.multiprocessors / problem.rows;
  const int useful = gpu::sampling::row_tiles(problem) / gpu::sampling::kWarps;
  const unsigned team_size = clamp_to(min_of(fair_share, useful), 1, 8);
  return {.team_size = static_cast<int>(std::bit_floor(team_size)),
          .shared_bytes = fair_share > 0 ? device.shared_bytes_per_block : 0};
}

}  // namespace

Status sample(const SampleProblem& problem, const Launch& launch) {
  return gpu::sampling::run<Target>(problem, launch, plan_for(problem, gpu::device_info(launch.device)));
}

}  // namespace sparsemla::sm90
