// How the accumulators of values^T x probs^T leave their registers, two adjacent channels at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/general/storage.cuh"
#include "backends/cuda/ptx/pairs.cuh"

namespace sparsemla::gpu::attention {

// Turns channels r and r + 8 into the pair that starts at `traded_channel`.
__device__ __forceinline__ float2 trade_with_next_row(const ThreadCoord& coord, float upper, float lower) {
  const bool odd = coord.row() % 2 != 0;
  const float traded = __shfl_xor_sync(kAllLanes, odd ? upper : lower, 4);
  return odd ? float2{traded, lower} : float2{upper, traded};
}

__device__ __forceinline__ int traded_channel(const ThreadCoord& coord) { return coord.row() + coord.row() % 2 * 7; }

// `offset` is a constant number of channels, which then costs no instruction.
template <DType kType>
__device__ __forceinline__ void store_pair(const OutputRow& q_row, int channel, int offset, float2 pair) {
  constexpr int kBytes = kType == DType::kFloat32 ? 4 : 2;
  std::byte* to = q_row.channels + channel * kBytes + offset * kBytes;
  if (q_row.channels == nullptr) return;
  __builtin_assume(__isGlobal(to));
  if constexpr (kType == DType::kFloat32) {
    *reinterpret_cast<float2*>(to) = pair;
  } else {
    *reinterpret_cast<uint32_t*>(to) = ptx::pack_pair<kType>(pair.x, pair.y);
  }
}

}  // namespace sparsemla::gpu::attention
