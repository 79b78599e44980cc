// One CTA for each row. It compacts a tile of pools in shared memory, then writes their positions with coalesced
// stores.
#include "backends/cuda/cache/kernels.h"
#include "backends/cuda/primitives/request_lookup.cuh"
#include "backends/cuda/primitives/scan.cuh"
#include "core/divisor.h"
#include "core/pools.h"

namespace sparsemla::gpu::cache {
namespace {

constexpr int kThreads = 256;

struct Tile {
  int32_t first_positions[kThreads];  // -1 for a pool without positions.
  CtaScan<int32_t, kThreads> scan;
};

// Each thread has one pool. Writes those that are `kept` to the front of the tile, in order, and returns their count.
__device__ __forceinline__ int32_t compact(Tile& tile, Range positions, bool kept) {
  int32_t count = 0;
  const int32_t rank = tile.scan.exclusive_sum(kept ? 1 : 0, count);  // Its barrier also ends the last tile's reads.
  if (kept) tile.first_positions[rank] = positions.empty() ? -1 : positions.begin;
  __syncthreads();
  return count;
}

__global__ void __launch_bounds__(kThreads)
    expand_pools_kernel(const __grid_constant__ ExpandPoolsProblem problem, Divisor kpool) {
  __shared__ Tile tile;
  const auto row = static_cast<int32_t>(blockIdx.x);
  const auto thread = static_cast<int32_t>(threadIdx.x);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  const Token token = guess_token(problem.batch, row, problem.rows);
  const int32_t pools = token.is_padding() ? 0 : problem.pools;
  int32_t* out = problem.out.row(row);
  int32_t written = 0;
  for (int32_t first = 0; first < pools; first += kThreads) {
    const bool present = first + thread < pools;
    const Range positions = pool_positions(present ? problem.pool_ids.row(row)[first + thread] : -1, kpool.value());
    const int32_t columns = compact(tile, positions, problem.packed ? !positions.empty() : present) * kpool.value();
    for (int32_t column = thread; column < columns; column += kThreads) {
      const int32_t position = tile.first_positions[kpool.quotient(column)];
      out[written + column] = position < 0 ? -1 : position + kpool.remainder(column);
    }
    written += columns;
  }
  const Range tail = problem.always_select_tail ? tail_positions(token, kpool.value()) : Range{};
  for (int32_t column = thread; written + column < problem.columns(); column += kThreads) {
    out[written + column] = column < tail.size() ? tail.begin + column : -1;
  }
}

}  // namespace

Status expand_pools(const ExpandPoolsProblem& problem, const Launch& launch) {
  return launch_kernel<expand_pools_kernel>(launch, {.blocks = dim3(problem.rows), .threads = kThreads}, problem,
                                            Divisor(problem.kpool));
}

}  // namespace sparsemla::gpu::cache
