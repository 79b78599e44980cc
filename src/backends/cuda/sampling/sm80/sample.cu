#include "backends/cuda/sampling/sm80/sample.h"

#include "backends/cuda/sampling/kernel.cuh"

namespace sparsemla::gpu::sm80 {
namespace {

struct Target;

constexpr int kSharedBytes = 99 << 10;

}  // namespace

// Without clusters a row has one block. A stash pays only while each block has an SM to itself.
Status sample(const SampleProblem& problem, const Launch& launch) {
  const bool one_wave = problem.rows <= gpu::device_info(launch.device).sm_count;
  return gpu::sampling::run<Target>(problem, launch, {.team_size = 1, .shared_bytes = one_wave ? kSharedBytes : 0});
}

}  // namespace sparsemla::gpu::sm80
