// Warpgroup products of bf16 or fp16 operands. Warp w holds rows 16 * w to 16 * w + 15, laid out as for mma.sync.
#pragma once

#include <cstdint>

#include "backends/cuda/sm90/ptx/warpgroup.cuh"
#include "backends/cuda/sm90/ptx/wgmma_operands.cuh"
#include "sparsemla/tensor.h"

namespace sparsemla::sm90 {

// sum[64 x n] += a[64 x 16] * b[n x 16]^T with `a` in registers, for n = 16, 32 or 64.
// To start from zero, `overwrite`: zeros written by other instructions can make ptxas serialise the products.
template <DType kType, int kSums>
__device__ __forceinline__ void wgmma_from_registers(float (&sum)[kSums], const uint32_t (&a)[4], uint64_t b,
                                                     bool overwrite) {
#define SPARSEMLA_WGMMA(type, n, count, inputs, flag)                                                   \
  asm volatile("{ .reg .pred keep; setp.eq.u32 keep, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
               "k16.f32." type "." type " {" SPARSEMLA_FIRST_##count "}, " inputs ", keep, 1, 1, 0; }"  \
               : SPARSEMLA_SUMS_##count(sum, 0)                                                         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<uint32_t>(overwrite)))
#define SPARSEMLA_WGMMA_OF_TYPE(...)         \
  if constexpr (kType == DType::kBFloat16) { \
    SPARSEMLA_WGMMA("bf16", __VA_ARGS__);    \
  } else {                                   \
    SPARSEMLA_WGMMA("f16", __VA_ARGS__);     \
  }
  if constexpr (kSums == 8) {
    SPARSEMLA_WGMMA_OF_TYPE(16, 8, "{%8, %9, %10, %11}, %12", "%13")
  } else if constexpr (kSums == 16) {
    SPARSEMLA_WGMMA_OF_TYPE(32, 16, "{%16, %17, %18, %19}, %20", "%21")
  } else {
    static_assert(kSums == 32);
    SPARSEMLA_WGMMA_OF_TYPE(64, 32, "{%32, %33, %34, %35}, %36", "%37")
  }
#undef SPARSEMLA_WGMMA_OF_TYPE
#undef SPARSEMLA_WGMMA
}

}  // namespace sparsemla::sm90
