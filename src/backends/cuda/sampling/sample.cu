// The plain sampling kernel: a cluster of CTAs for each row. docs/kernels/sampling.md explains it.
#include <cstdint>

#include "backends/cuda/runtime/launch.cuh"
#include "backends/cuda/sampling/choose.cuh"
#include "backends/cuda/sampling/kernels.h"
#include "backends/cuda/sampling/plan.h"
#include "backends/problems/sample.h"

namespace sparsemla::gpu::sampling {
namespace {

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    sample_kernel(const __grid_constant__ DrawProblem problem, const Partition partition) {
  Storage& shared = storage();
  const Cluster cluster = Cluster::current();
  const auto row = static_cast<int32_t>(blockIdx.x / cluster.size);
  const T* logits = reinterpret_cast<const T*>(problem.logits.row(row));
  if (threadIdx.x == 0) shared.row = row;
  prepare_first_pass(slice_of_row(logits, problem.vocabulary, partition, cluster));

  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (threadIdx.x == kThreads - 1)
    shared.filters = Filters::of(problem, row, 0);  // The last warp has the fewest tiles.
  copy_partial_tiles(logits, problem.vocabulary);
  first_pass<T>();
  const Maxima segments = share_first_pass(cluster);

  const bool valid = shared.stats.best != -kInfinity && !shared.filters.has_nan;
  const uint32_t token = valid ? position_at(choose<T>(segments)) - shared.slice.first_position : 0;
  if (!valid)
    cluster.sync_shared();  // No CTA may leave while another reads its RowStats. A gather ends with a barrier.
  if (threadIdx.x == 0 && cluster.rank == 0) {
    problem.out_tokens[shared.row] = static_cast<int32_t>(token);
    problem.out_valid[shared.row] = valid ? 1 : 0;
  }
}

}  // namespace

Status run(const SampleProblem& problem, const Arch& arch, const Launch& launch) {
  if (!problem.is_plain()) return run_adjusted(problem, arch, launch);
  KernelResources kernel{.storage_bytes = sizeof(Storage)};
  if (arch.has_clusters) kernel.clusters = cluster_counts<sample_kernel<float>>(launch);
  const auto [grid, partition] = plan_sample(problem, arch, launch.device, kernel);
  switch (problem.logits.dtype) {
    case DType::kBFloat16: return launch_kernel<sample_kernel<__nv_bfloat16>>(launch, grid, problem, partition);
    case DType::kFloat16: return launch_kernel<sample_kernel<__half>>(launch, grid, problem, partition);
    default: return launch_kernel<sample_kernel<float>>(launch, grid, problem, partition);
  }
}

}  // namespace sparsemla::gpu::sampling
