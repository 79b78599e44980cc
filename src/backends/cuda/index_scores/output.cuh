// What the scoring kernels write.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/job.h"
#include "backends/cuda/primitives/request_lookup.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace sparsemla::gpu::index_scores {

// 2 max(0, x), exactly. Unlike FMNMX, FADD runs at the full rate and keeps a NaN.
__device__ __forceinline__ float twice_relu(float x) { return x + fabsf(x); }

// Of two lanes `distance` apart, the lower gets the sum of their `first` and the `upper` that of their `second`.
__device__ __forceinline__ float reduce_scatter(float first, float second, bool upper, int distance) {
  return (upper ? second : first) + __shfl_xor_sync(kAllLanes, upper ? first : second, distance);
}

// The maximum over the lanes that are a multiple of kFrom apart, within each group of kTo lanes. It ignores NaN, and is
// -inf if all are NaN.
template <int kFrom, int kTo>
__device__ __forceinline__ float max_over_lanes(float value) {
  value = fmaxf(value, -kInfinity);
#pragma unroll
  for (int distance = kFrom; distance < kTo; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// One warp writes -inf to `columns` of a row.
__device__ __forceinline__ void write_padding(float* row, Range columns) {
#pragma unroll 4
  for (int64_t column = int64_t{columns.begin} + threadIdx.x % kWarpSize; column < columns.end; column += kWarpSize) {
    row[column] = -kInfinity;
  }
}

// Writes -inf to every column that is no candidate. `warps` warps of each CTA take part, and the caller is number
// `warp`. Where a tile reaches past a row's candidates, the CTA that scores it writes the same value, so the race is
// harmless.
__device__ __forceinline__ void fill_rest(const ScoreJob& job, int warp, int warps) {
  const ScoreTarget& target = job.chunk.target;
  const int32_t all_warps = warps * static_cast<int>(gridDim.x);
  const int32_t rows = job.scoring.rows;
  const int32_t parts = max(all_warps / rows, 1);  // Of one row.
  const auto columns = static_cast<int32_t>(target.columns);
  const int64_t part_columns = round_up(int64_t{ceil_div(columns, parts)}, kWarpSize);
  for (uint32_t unit = warp * gridDim.x + blockIdx.x; unit < rows * parts; unit += all_warps) {
    const auto row = static_cast<int32_t>(unit / parts);
    const auto edge = [&](int64_t part) { return static_cast<int32_t>(min_of<int64_t>(part * part_columns, columns)); };
    const Range part{edge(unit % parts), edge(unit % parts + 1)};
    const Range candidates = job.scoring.candidates(find_token(job.scoring.batch, row));
    write_padding(target.scores.row(row), part.intersect({0, candidates.begin}));
    write_padding(target.scores.row(row), part.intersect({candidates.end, columns}));
  }
}

}  // namespace sparsemla::gpu::index_scores
