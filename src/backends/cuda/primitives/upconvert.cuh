// e4m3 to f16, also on GPUs that have no instruction for it.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/ptx/pairs.cuh"

namespace sparsemla::gpu {

// Two bytes as an f16 pair that is 2^8 too small. The selector sign-extends them, and the shift aligns their fields
// with those of f16.
template <int kSelector>
__device__ __forceinline__ uint32_t upconvert_pair(uint32_t bytes) {
  const uint32_t extended = ptx::prmt<kSelector>(bytes);
  const uint32_t pair = (extended << 7) & 0xBF80BF80;
  // Only NaN, which is all ones, carries into the top bit of the exponent.
  return pair | ((pair + 0x00800080) & 0x40004000);
}

#if __CUDA_ARCH__ >= 890
inline constexpr bool kHasE4m3Conversion = true;
#else
inline constexpr bool kHasE4m3Conversion = false;
#endif

// Bytes 0 and 1, then bytes 2 and 3, at their true size.
__device__ __forceinline__ void upconvert_word(uint32_t bytes, uint32_t& first, uint32_t& second) {
  if constexpr (kHasE4m3Conversion) {
    ptx::e4m3x4_to_f16x2(bytes, first, second);
  } else {
    constexpr uint32_t kTwice256 = 0x5C005C00;
    first = ptx::multiply_pairs<DType::kFloat16>(upconvert_pair<0x9180>(bytes), kTwice256);
    second = ptx::multiply_pairs<DType::kFloat16>(upconvert_pair<0xB3A2>(bytes), kTwice256);
  }
}

}  // namespace sparsemla::gpu
