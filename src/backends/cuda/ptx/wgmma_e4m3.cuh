// Warpgroup products of e4m3 operands in shared memory. The sums are laid out as in wgmma_16bit.cuh.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/warpgroup.cuh"
#include "backends/cuda/ptx/wgmma_operands.cuh"

namespace sparsemla::sm90 {

inline constexpr int kE4m3ProductDepth = 32;

// sum[64 x n] = a[64 x 32] * b[n x 32]^T, plus the old sum if kAdd, for n = 64, 128 or 256.
template <bool kAdd, int kSums>
__device__ __forceinline__ void wgmma_e4m3(float (&sum)[kSums], uint64_t a, uint64_t b) {
#define SPARSEMLA_WGMMA(n, count, inputs)                                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" SPARSEMLA_FIRST_##count "}, " inputs \
                                                                                                    ", 1, 1;"    \
               : SPARSEMLA_SUMS_##count(sum, 0)                                                                  \
               : "l"(a), "l"(b), "n"(kAdd ? 1 : 0))
  if constexpr (kSums == 32) {
    SPARSEMLA_WGMMA(64, 32, "%32, %33, %34");
  } else if constexpr (kSums == 64) {
    SPARSEMLA_WGMMA(128, 64, "%64, %65, %66");
  } else {
    static_assert(kSums == 128);
    SPARSEMLA_WGMMA(256, 128, "%128, %129, %130");
  }
#undef SPARSEMLA_WGMMA
}

}  // namespace sparsemla::sm90
