// Cuts packed rows into chunks on the device.
#pragma once

#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/top_k/chunks.h"

namespace sparsemla::gpu::top_k::sm90 {

// For a whole warp: the first rows of the `rest` that fit the space.
__device__ __forceinline__ Range next_chunk(const ScoringView& scoring, const ScoreSpace& space, Range rest) {
  int32_t allowed = rest.size();
  int64_t before = 0;
#pragma unroll 1
  for (int32_t first = 0; first < scoring.batch.requests; first += kWarpSize) {
    const int32_t index = first + lane_index();
    const Request request = index < scoring.batch.requests ? scoring.batch.request(index) : Request{};
    const int64_t own = space.floats_for(scoring, request, rest);
    const int64_t through = before + warp_prefix_sum(own);
    const auto room = static_cast<int32_t>(max_of<int64_t>(space.floats - (through - own), 0));
    if (own > room) {
      const int32_t fitting = room / space.row_floats(space.columns_for(scoring, request));
      allowed = min(allowed, max(request.first_row - rest.begin, 0) + fitting);
    }
    before = min_of<int64_t>(__shfl_sync(kAllLanes, through, kWarpSize - 1), space.floats);
  }
  // Fewer than full rows are allowed only where requests' rows overlap.
  allowed = max(__reduce_min_sync(kAllLanes, allowed), full_rows(scoring, space));
  return {rest.begin, rest.begin + min(allowed, rest.size())};
}

}  // namespace sparsemla::gpu::top_k::sm90
