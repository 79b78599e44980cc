// append, gather and copy_entries for a cache with several key heads. Up to a warp takes one head of one entry, first
// its key and then its value.
#include <algorithm>
#include <bit>

#include "backends/cuda/cache/kernels.h"
#include "backends/cuda/cache/norm_rope.cuh"
#include "backends/cuda/primitives/request_lookup.cuh"
#include "backends/cuda/primitives/row_threads.cuh"
#include "core/status_macros.h"
#include "formats/scale_rule.h"

namespace sparsemla::gpu::cache {
namespace {

constexpr int kMaxWidth = kWarpSize * kRunChannels;

struct HeadTask {
  int32_t row;
  int32_t head;
  int32_t channel;  // The first of this lane's run. The last lanes of some widths lie past the end.
  bool exists;      // If not, it repeats the last row.
};

class HeadTasks {
 public:
  template <class Problem>
  explicit HeadTasks(const Problem& problem)
      : threads_(static_cast<int>(std::bit_ceil(static_cast<unsigned>(problem.cache.layout.width() / kRunChannels)))),
        heads_(problem.key_heads.count),
        rows_(problem.rows) {}

  Grid grid() const { return threads_.grid(rows_ * heads_.value()); }
  __device__ __forceinline__ int lanes() const { return threads_.count(); }

  __device__ __forceinline__ HeadTask own() const {
    const int32_t row = heads_.quotient(threads_.row());
    return {min(row, rows_ - 1), heads_.remainder(threads_.row()), threads_.thread_in_row() * kRunChannels,
            row < rows_};
  }

 private:
  RowThreads threads_;
  Divisor heads_;
  int32_t rows_;
};

__device__ __forceinline__ DType stored_type(const CacheView& cache) {
  return cache.layout.quantized.channels > 0 ? DType::kFloat8E4M3 : cache.layout.plain.dtype;
}

__device__ __forceinline__ Run load_run(const std::byte* row, DType dtype, int32_t channel) {
  switch (dtype) {
    case DType::kBFloat16: return StoredRun<DType::kBFloat16>::load(row, channel).unpack();
    case DType::kFloat16: return StoredRun<DType::kFloat16>::load(row, channel).unpack();
    case DType::kFloat8E4M3: return StoredRun<DType::kFloat8E4M3>::load(row, channel).unpack();
    default: return StoredRun<DType::kFloat32>::load(row, channel).unpack();
  }
}

__device__ __forceinline__ void store_run(const CacheView& cache, Entry entry, int32_t channel, const Run& run) {
  if (channel >= cache.layout.width()) return;
  if (stored_type(cache) == DType::kBFloat16) return store_as<DType::kBFloat16>(cache.row(entry), channel, run);
  if (stored_type(cache) == DType::kFloat16) return store_as<DType::kFloat16>(cache.row(entry), channel, run);
  StoredRun<DType::kFloat8E4M3> codes{};
#pragma unroll
  for (int i = 0; i < kRunChannels; ++i)
    codes.words[i / 4] |= uint32_t{quantize_value(run.values[i], cache.whole_cache_scale)} << i % 4 * 8;
  codes.store(cache.row(entry), channel);
}

__global__ void __launch_bounds__(RowThreads::kCtaThreads)
    append_heads_kernel(const __grid_constant__ AppendProblem problem, HeadTasks tasks, float norm_share) {
  __shared__ NormTable<kMaxWidth> table;
  const auto& [norm, rotation] = problem.norm_rope;
  const HeadTask task = tasks.own();
  const HeadShape shape = problem.cache.layout.head_shape();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  Run key[1] = {};
  Run value{};
  if (task.channel < shape.key_width)
    key[0] = load_run(problem.values.row(task.row, task.head), problem.values.dtype, task.channel);
  if (task.channel < shape.value_width)
    value = load_run(problem.head_values.row(task.row, task.head), problem.head_values.dtype, task.channel);
  const Token token = guess_token(problem.batch, task.row, problem.rows);
  const Entry entry = problem.destination(task.row, token);
  if (norm.given()) {
    table.fill<RowThreads::kCtaThreads>(norm, static_cast<int>(threadIdx.x));
    __syncthreads();
    normalize(norm, norm_share, table, LaneRuns<1>::in_order(tasks.lanes(), task.channel / kRunChannels, rotation),
              key);
  }
  if (rotation.given()) {
    Angles angles;
    angles.load(rotation, rotation.table_row(problem.batch, token, task.row), task.channel);
    angles.rotate(rotation, key[0]);
  }
  if (!task.exists || !entry.valid()) return;
  store_run(problem.key_heads.keys_of(problem.cache, task.head), entry, task.channel, key[0]);
  store_run(problem.key_heads.values_of(problem.cache, task.head), entry, task.channel, value);
}

__global__ void __launch_bounds__(RowThreads::kCtaThreads)
    gather_heads_kernel(const __grid_constant__ GatherProblem problem, HeadTasks tasks) {
  const HeadTask task = tasks.own();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (!task.exists) return;

  const Entry entry = problem.cache.slot_entry(problem.slots[task.row]);
  const auto read = [&](const CacheView& cache, float* out) {
    if (task.channel >= cache.layout.width()) return;
    Run run{};
    if (entry.valid()) {
      run = load_run(cache.row(entry), stored_type(cache), task.channel);
#pragma unroll
      for (float& value : run.values) value *= cache.whole_cache_scale;
    }
    store_as<DType::kFloat32>(out, task.channel, run);
  };
  read(problem.key_heads.keys_of(problem.cache, task.head), problem.out_keys.row(task.row, task.head));
  read(problem.key_heads.values_of(problem.cache, task.head), problem.out_values.row(task.row, task.head));
}

// In the workspace, each head's key and value lie side by side.
template <DType kType>
__global__ void __launch_bounds__(RowThreads::kCtaThreads)
    copy_heads_kernel(const __grid_constant__ CopyEntriesProblem problem, HeadTasks tasks, CopyPass pass,
                      std::byte* workspace) {
  const HeadTask task = tasks.own();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const Entry from = problem.cache.slot_entry(problem.sources[task.row]);
  const Entry to = problem.cache.slot_entry(problem.destinations[task.row]);
  if (!task.exists || !from.valid() || !to.valid()) return;

  const HeadShape shape = problem.cache.layout.head_shape();
  const auto copy = [&](const CacheView& cache, int32_t earlier_channels) {
    if (task.channel >= cache.layout.width()) return;
    const int32_t in_entry = task.head * (shape.key_width + shape.value_width) + earlier_channels;
    const int64_t staged = int64_t{task.row} * problem.row_bytes + in_entry * size_of(kType);
    StoredRun<kType>::load(pass == CopyPass::kFromWorkspace ? workspace + staged : cache.row(from), task.channel)
        .store(pass == CopyPass::kToWorkspace ? workspace + staged : cache.row(to), task.channel);
  };
  copy(problem.key_heads.keys_of(problem.cache, task.head), 0);
  copy(problem.key_heads.values_of(problem.cache, task.head), shape.key_width);
}

}  // namespace

Status append_heads(const AppendProblem& problem, const Launch& launch) {
  const HeadTasks tasks(problem);
  return launch_kernel<append_heads_kernel>(launch, tasks.grid(), problem, tasks, norm_share(problem.norm_rope.norm));
}

Status gather_heads(const GatherProblem& problem, const Launch& launch) {
  const HeadTasks tasks(problem);
  return launch_kernel<gather_heads_kernel>(launch, tasks.grid(), problem, tasks);
}

Status copy_heads(const CopyEntriesProblem& problem, const Launch& launch) {
  const HeadTasks tasks(problem);
  for (const CopyPass pass : problem.passes()) {
    SPARSEMLA_TRY(problem.cache.layout.quantized.channels > 0
                      ? launch_kernel<copy_heads_kernel<DType::kFloat8E4M3>>(launch, tasks.grid(), problem, tasks, pass,
                                                                             launch.workspace)
                      : launch_kernel<copy_heads_kernel<DType::kBFloat16>>(launch, tasks.grid(), problem, tasks, pass,
                                                                           launch.workspace));
  }
  return {};
}

}  // namespace sparsemla::gpu::cache
