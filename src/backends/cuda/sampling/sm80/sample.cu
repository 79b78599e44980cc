#include "backends/cuda/sampling/sm80/sample.h"

#include "backends/cuda/sampling/kernel.cuh"

namespace sparsemla::gpu::sm80 {
namespace {

struct Target;

constexpr int kSharedBytes = 99 << 10;

}  // namespace

// Without clusters a row has one CTA. A tile cache pays only while each CTA has an SM to itself.
Status sample(const SampleProblem& problem, const Launch& launch) {
  const bool one_wave = problem.rows <= device_info(launch.device).sm_count;
  return sampling::run<Target>(problem, launch, {.cluster_size = 1, .shared_bytes = one_wave ? kSharedBytes : 0});
}

}  // namespace sparsemla::gpu::sm80
