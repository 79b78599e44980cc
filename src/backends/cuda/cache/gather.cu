// Reads cache entries back as f32. Up to a warp works on each row.
#include <algorithm>

#include "backends/cuda/cache/kernels.h"
#include "backends/cuda/cache/supports.h"
#include "backends/cuda/primitives/chunks.cuh"
#include "backends/cuda/primitives/row_threads.cuh"

namespace sparsemla::gpu::cache {
namespace {

constexpr int kChannels = kGatherChannels;

__device__ __forceinline__ Chunk<kChannels> load_from_cache(const CacheView& cache, Entry entry, int32_t channel) {
  const auto& [quantized, plain, scales, value_width] = cache.layout;
  const std::byte* row = cache.row(entry);
  if (channel >= quantized.channels) {
    const int32_t first = channel - quantized.channels;
    return plain.dtype == DType::kBFloat16
               ? StoredChunk<DType::kBFloat16, kChannels>::load(row + plain.offset, first).unpack()
               : StoredChunk<DType::kFloat16, kChannels>::load(row + plain.offset, first).unpack();
  }
  const auto stored = StoredChunk<DType::kFloat8E4M3, kChannels>::load(row + quantized.offset, channel);
  const float scale = cache.group_scale(entry, channel / scales.group_channels);
  Chunk<kChannels> chunk = stored.unpack();
#pragma unroll
  for (float& value : chunk.values) value *= scale;
  return chunk;
}

__global__ void __launch_bounds__(RowThreads::kCtaThreads)
    gather_kernel(const __grid_constant__ GatherProblem problem, RowThreads threads) {
  const int32_t row = threads.row();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (row >= problem.rows) return;

  const Entry entry = problem.cache.slot_entry(problem.slots[row]);
  const int32_t width = problem.cache.layout.width();
  for (int32_t channel = threads.thread_in_row() * kChannels; channel < width; channel += threads.count() * kChannels) {
    const Chunk<kChannels> chunk = entry.valid() ? load_from_cache(problem.cache, entry, channel) : Chunk<kChannels>{};
    store_as<DType::kFloat32>(problem.out.row(row), channel, chunk);
  }
}

}  // namespace

Status gather(const GatherProblem& problem, const Launch& launch) {
  const RowThreads threads(std::min(problem.cache.layout.width() / kChannels, kWarpSize));
  return launch_kernel<gather_kernel>(launch, threads.grid(problem.rows), problem, threads);
}

}  // namespace sparsemla::gpu::cache
