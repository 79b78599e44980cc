// Finds the request that a row belongs to, with few dependent loads.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/runtime/launch.cuh"
#include "core/batch_view.h"

namespace sparsemla::gpu {

// BatchView::token for a whole warp that asks about one row. A binary search waits for memory once for each level. This
// 32-ary search waits once for up to 32 requests, and once more for each further factor of 32.
__device__ __forceinline__ Token find_token(const BatchView& batch, int32_t row) {
  if (batch.requests == 0) return {};
  const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
  int32_t first = 0;
  int32_t count = batch.requests;
  while (count > kWarpSize) {
    const int32_t step = ceil_div(count, kWarpSize);
    const bool at_or_before = lane * step < count && batch.row_offsets[first + lane * step] <= row;
    const int32_t skipped = (31 - __clz(static_cast<int>(__ballot_sync(kAllLanes, at_or_before) | 1))) * step;
    first += skipped;
    count = min(step, count - skipped);
  }
  const int32_t probe = first + min(lane, count - 1);
  const int32_t first_row = batch.row_offsets[probe];
  const int32_t end_row = batch.row_offsets[probe + 1];
  const int32_t length = batch.cache_lengths[probe];
  const int owner = 31 - __clz(static_cast<int>(__ballot_sync(kAllLanes, lane < count && first_row <= row) | 1));
  const Request request =
      batch.request_from(first + owner, __shfl_sync(kAllLanes, first_row, owner),
                         __shfl_sync(kAllLanes, end_row, owner), __shfl_sync(kAllLanes, length, owner));
  return BatchView::token_in(request, row);
}

// The same in one trip to memory if `guess` is the row's request. No branch comes before the loads, so they start
// together with the caller's own. It also takes a batch that is not given.
__device__ __forceinline__ Token find_token_near(const BatchView& batch, int32_t row, int32_t guess) {
  const bool reads = batch.given() & (batch.requests > 0);
  const int32_t first_row = ptx::load_or(reads, batch.row_offsets + guess, -1);
  const int32_t end_row = ptx::load_or(reads, batch.row_offsets + guess + 1, -1);
  const int32_t length = ptx::load_or(reads, batch.cache_lengths + guess, -1);
  Token token = BatchView::token_in(batch.request_from(guess, first_row, end_row, length), row);
  if (__builtin_expect(reads & !token.request.valid(), 0)) token = find_token(batch, row);
  return token;
}

// BatchView::token for one thread. It first tries the request that would own the row if all had equally many of the
// `rows`, as they do in decoding; then it waits for memory only once.
__device__ __forceinline__ Token guess_token(const BatchView& batch, int32_t row, int32_t rows) {
  if (batch.requests == 0) return {};
  const float share = __fdividef(static_cast<float>(row) + 0.5F, static_cast<float>(rows));
  const int32_t guess = min(static_cast<int32_t>(share * static_cast<float>(batch.requests)), batch.requests - 1);
  const Token token = BatchView::token_in(batch.request(guess), row);
  return token.request.valid() ? token : batch.token(row);
}

}  // namespace sparsemla::gpu
