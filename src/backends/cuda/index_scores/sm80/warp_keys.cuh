#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/output.cuh"
#include "backends/cuda/index_scores/sm80/storage.cuh"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace sparsemla::gpu::sm80::scores {

// A warp's 32 keys in registers, widened once for all the rows that score them. Lane l has parts of the keys
// l / 4 + 8 i, for i from 0 to 3.
class WarpKeys {
 public:
  // The key whose sum a lane gets.
  __device__ __forceinline__ static int own_key() {
    return gpu::lane_index() / kQuadLanes + gpu::lane_index() % kQuadLanes * 8;
  }

  __device__ __forceinline__ explicit WarpKeys(const KeyBuffer& buffer) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int piece = 0; piece < kLanePieces; ++piece) {
        const int offset = gpu::swizzled_offset(gpu::lane_index() / kQuadLanes + 8 * i,
                                                gpu::lane_index() % kQuadLanes * kLanePieces + piece);
        const WidePiece wide = widen(*reinterpret_cast<const uint4*>(buffer.rows + offset));
#pragma unroll
        for (int pair = 0; pair < 8; ++pair)
          fragments_[i / 2][4 * piece + pair / 2][pair % 2 * 2 + i % 2] = wide.pairs[pair];
      }
    }
  }

  // The weighted sum over the heads in `octets`, for own_key.
  __device__ __forceinline__ float sum_heads(const Queries& queries, Range octets) const {
    float sums[4] = {};
#pragma unroll 1
    for (int octet = octets.begin; octet < octets.end; ++octet) {
      float dots[4][2] = {};
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        const uint4 heads = queries.fragments[octet][step / 2][gpu::lane_index()];
        multiply(dots, step, heads.x, heads.y);
        multiply(dots, step + 1, heads.z, heads.w);
      }
      const float2 weights =
          reinterpret_cast<const float2*>(queries.weights + octet * kOctetHeads)[gpu::lane_index() % kQuadLanes];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] = fmaf(weights.y, gpu::twice_relu(dots[i][1]), fmaf(weights.x, gpu::twice_relu(dots[i][0]), sums[i]));
      }
    }
    return trade(trade(sums[0], sums[1], 1), trade(sums[2], sums[3], 1), 2) * (kProductScale / 2);
  }

 private:
  __device__ __forceinline__ void multiply(float (&dots)[4][2], int step, uint32_t even, uint32_t odd) const {
    ptx::mma_m16n8k16<DType::kFloat16>(&dots[0][0], fragments_[0][step], even, odd);
    ptx::mma_m16n8k16<DType::kFloat16>(&dots[2][0], fragments_[1][step], even, odd);
  }

  // Of two lanes `distance` apart, the lower gets the sum of their `first` and the upper that of their `second`.
  __device__ __forceinline__ static float trade(float first, float second, int distance) {
    const bool upper = (gpu::lane_index() & distance) != 0;
    return (upper ? second : first) + __shfl_xor_sync(gpu::kAllLanes, upper ? first : second, distance);
  }

  uint32_t fragments_[2][kSteps][4];
};

}  // namespace sparsemla::gpu::sm80::scores
