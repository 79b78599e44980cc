// Up to a warp for each row. The values are on their way while the threads work out where they go.
#include <algorithm>

#include "backends/cuda/common/batch_search.cuh"
#include "backends/cuda/common/rowwise/kernels.h"
#include "backends/cuda/common/rowwise/quantize.cuh"
#include "backends/cuda/common/rowwise/row_threads.cuh"

namespace sparsemla::gpu::rowwise {
namespace {

template <DType kType, int kChannels, int kPasses>
__global__ void __launch_bounds__(RowThreads::kBlockThreads)
    append_kernel(const __grid_constant__ AppendProblem problem, RowThreads threads) {
  const int32_t row = threads.row();
  const int32_t width = problem.cache.layout.width();
  const auto channel_in = [&](int pass) { return (pass * kWarpSize + threads.member()) * kChannels; };
  wait_for_earlier_kernels();
  let_next_kernel_start();

  using Stored = StoredChunk<kType, kChannels>;
  Stored stored[kPasses] = {};
  Entry entry;
  if (row < problem.rows) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (channel_in(pass) < width) stored[pass] = Stored::load(problem.values.row(row), channel_in(pass));
    }
    entry = problem.destination(row, guess_token(problem.batch, row, problem.rows));
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    store_in_cache(problem.cache, entry, channel_in(pass), stored[pass].unpack(), problem.scale_rule);
  }
}

// Instructions bound the rotation, not memory. So a thread takes a run from each half of a row, which halves the work
// of finding the entry and keeps the last butterflies out of the shuffles.
constexpr int kHalves = 2;

template <DType kType>
__global__ void __launch_bounds__(RowThreads::kBlockThreads)
    append_rotated_kernel(const __grid_constant__ AppendProblem problem, RowThreads threads) {
  const int32_t row = threads.row();
  const int32_t width = problem.cache.layout.quantized.channels;
  const int32_t channel = threads.member() * kWideChunk;
  wait_for_earlier_kernels();
  let_next_kernel_start();

  StoredChunk<kType, kHalves* kWideChunk> stored = {};
  Entry entry;
  if (row < problem.rows) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const auto run =
          StoredChunk<kType, kWideChunk>::load(problem.values.row(row), channel + half * (width / kHalves));
      memcpy(stored.words + half * run.kWords, run.words, sizeof(run.words));
    }
    entry = problem.destination(row, guess_token(problem.batch, row, problem.rows));
  }
  store_index_key<kHalves>(problem.cache, entry, channel, rotated<kType, kHalves>(stored.unpack(), width),
                           problem.scale_rule);
}

Status launch_rotated(const AppendProblem& problem, const Launch& launch) {
  const RowThreads threads(problem.cache.layout.width() / (kHalves * kWideChunk));
  return with_float_type(problem.values.dtype, [&](auto type) {
    return launch_kernel<append_rotated_kernel<type()>>(launch, threads.grid(problem.rows), problem, threads);
  });
}

template <int kChannels, int kWidest>
Status launch_append(const AppendProblem& problem, const Launch& launch) {
  constexpr int kPasses = ceil_div(kWidest, kWarpSize * kChannels);
  const RowThreads threads(std::min(problem.cache.layout.width() / kChannels, kWarpSize));
  return with_float_type(problem.values.dtype, [&](auto type) {
    return launch_kernel<append_kernel<type(), kChannels, kPasses>>(launch, threads.grid(problem.rows), problem,
                                                                    threads);
  });
}

}  // namespace

Status append(const AppendProblem& problem, const Launch& launch) {
  const Layout& layout = problem.cache.layout;
  if (problem.hadamard) return launch_rotated(problem, launch);
  // Each thread stores 16 bytes at a time, next to its neighbour's.
  if (layout.quantized.channels == 0) return launch_append<kWideChunk / 2, kMaxWidth>(problem, launch);
  if (layout.width() <= kValueChannels) return launch_append<kWideChunk, kValueChannels>(problem, launch);
  return launch_append<kWideChunk, kMaxWidth>(problem, launch);
}

}  // namespace sparsemla::gpu::rowwise
