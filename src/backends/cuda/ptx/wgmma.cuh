// Warpgroup products of bf16 or fp16 operands. Warp w holds rows 16 * w to 16 * w + 15, laid out as for mma.sync.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/warpgroup.cuh"
#include "backends/cuda/ptx/wgmma_operands.cuh"
#include "sparsemla/tensor.h"

namespace sparsemla::sm90 {

// Expands the SPARSEMLA_WGMMA in force with the type's name in PTX.
#define SPARSEMLA_FOR_TYPE(dtype, ...)                  \
  if constexpr ((dtype) == DType::kBFloat16) {          \
    SPARSEMLA_WGMMA("bf16" __VA_OPT__(, ) __VA_ARGS__); \
  } else {                                              \
    SPARSEMLA_WGMMA("f16" __VA_OPT__(, ) __VA_ARGS__);  \
  }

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
  if constexpr (kSums == 8) {
    SPARSEMLA_FOR_TYPE(kType, 16, 8, "{%8, %9, %10, %11}, %12", "%13");
  } else if constexpr (kSums == 16) {
    SPARSEMLA_FOR_TYPE(kType, 32, 16, "{%16, %17, %18, %19}, %20", "%21");
  } else {
    static_assert(kSums == 32);
    SPARSEMLA_FOR_TYPE(kType, 64, 32, "{%32, %33, %34, %35}, %36", "%37");
  }
#undef SPARSEMLA_WGMMA
}

// sum[64 x 64] += a[64 x 16] * b[64 x 16]^T with both in shared memory.
template <DType kType>
__device__ __forceinline__ void wgmma_64_columns(float (&sum)[32], uint64_t a, uint64_t b, bool overwrite) {
#define SPARSEMLA_WGMMA(type)                                                                                  \
  asm volatile("{ .reg .pred keep; setp.eq.u32 keep, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." type \
               "." type " {" SPARSEMLA_FIRST_32 "}, %32, %33, keep, 1, 1, 0, 0; }"                             \
               : SPARSEMLA_SUMS_32(sum, 0)                                                                     \
               : "l"(a), "l"(b), "r"(static_cast<uint32_t>(overwrite)))
  SPARSEMLA_FOR_TYPE(kType);
#undef SPARSEMLA_WGMMA
}

// sum[64 x n] += a[64 x 16] * b[16 x n], where b's rows are contiguous, for n = 128 or 256.
template <DType kType, int kSums>
__device__ __forceinline__ void wgmma_along_rows(float (&sum)[kSums], const uint32_t (&a)[4], uint64_t b) {
#define SPARSEMLA_WGMMA(type, n, count, inputs)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" SPARSEMLA_FIRST_##count \
               "}, " inputs ", 1, 1, 1, 1;"                                                                 \
               : SPARSEMLA_SUMS_##count(sum, 0)                                                             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  if constexpr (kSums == 64) {
    SPARSEMLA_FOR_TYPE(kType, 128, 64, "{%64, %65, %66, %67}, %68");
  } else {
    static_assert(kSums == 128);
    SPARSEMLA_FOR_TYPE(kType, 256, 128, "{%128, %129, %130, %131}, %132");
  }
#undef SPARSEMLA_WGMMA
}

#undef SPARSEMLA_FOR_TYPE

}  // namespace sparsemla::sm90
