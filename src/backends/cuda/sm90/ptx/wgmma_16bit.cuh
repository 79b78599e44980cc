// Warpgroup products of bf16 or fp16 operands. Warp w holds rows 16 * w to 16 * w + 15, laid out as for mma.sync.
#pragma once

#include <cstdint>

#include "backends/cuda/sm90/ptx/warpgroup.cuh"
#include "backends/cuda/sm90/ptx/wgmma_operands.cuh"
#include "sparsemla/tensor.h"

namespace sparsemla::sm90 {

// sum[64 x n] += a[64 x 16] * b[n x 16]^T with `a` in registers, for n = 16, 32 or 64.
template <DType kType, int kSums>
__device__ __forceinline__ void wgmma_from_registers(float (&sum)[kSums], const uint32_t (&a)[4], uint64_t b) {
#define SPARSEMLA_WGMMA(type, n, count, inputs)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" SPARSEMLA_FIRST_##count \
               "}, " inputs ", 1, 1, 1, 0;"                                                                 \
               : SPARSEMLA_SUMS_##count(sum, 0)                                                             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define SPARSEMLA_WGMMA_OF_TYPE(n, count, inputs) \
  if constexpr (kType == DType::kBFloat16) {      \
    SPARSEMLA_WGMMA("bf16", n, count, inputs);    \
  } else {                                        \
    SPARSEMLA_WGMMA("f16", n, count, inputs);     \
  }
  if constexpr (kSums == 8) {
    SPARSEMLA_WGMMA_OF_TYPE(16, 8, "{%8, %9, %10, %11}, %12")
  } else if constexpr (kSums == 16) {
    SPARSEMLA_WGMMA_OF_TYPE(32, 16, "{%16, %17, %18, %19}, %20")
  } else {
    static_assert(kSums == 32);
    SPARSEMLA_WGMMA_OF_TYPE(64, 32, "{%32, %33, %34, %35}, %36")
  }
#undef SPARSEMLA_WGMMA_OF_TYPE
#undef SPARSEMLA_WGMMA
}

}  // namespace sparsemla::sm90
