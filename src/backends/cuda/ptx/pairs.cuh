// Two bf16 or fp16 values in one register, the first in the low half, and conversions of FP8.
#pragma once

#include <cstdint>

#include "sparsemla/tensor.h"

namespace sparsemla::gpu::ptx {

template <DType kType>
__device__ __forceinline__ uint32_t pack_pair(float first, float second) {
  uint32_t pair = 0;
  if constexpr (kType == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

__device__ __forceinline__ uint32_t pack_pair(DType type, float first, float second) {
  return type == DType::kBFloat16 ? pack_pair<DType::kBFloat16>(first, second)
                                  : pack_pair<DType::kFloat16>(first, second);
}

template <DType kType>
__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
  float2 values;
  if constexpr (kType == DType::kBFloat16) {
    values = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
  }
  return values;
}

template <DType kType>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  if constexpr (kType == DType::kBFloat16) {
    // Before Hopper bf16 has only a fused multiply-add. Adding -0 changes nothing.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000U));
  } else {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  }
  return product;
}

__device__ __forceinline__ uint32_t bf16_power_twice(int exponent) {
  return static_cast<uint32_t>(127 + exponent) * 0x00800080U;
}

// As an operand of a multiplication, it costs no instruction.
template <int kHalf>
__device__ __forceinline__ uint32_t half_twice(uint32_t pair) {
  const auto half = static_cast<uint16_t>(pair >> (16 * kHalf));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half));
  return pair;
}

// NaN loses to any number.
template <DType kType>
__device__ __forceinline__ uint32_t max_abs(uint32_t a, uint32_t b) {
  uint32_t larger = 0;
  if constexpr (kType == DType::kBFloat16) {
    asm("{ .reg .b32 a, b; abs.bf16x2 a, %1; abs.bf16x2 b, %2; max.bf16x2 %0, a, b; }" : "=r"(larger) : "r"(a), "r"(b));
  } else {
    asm("{ .reg .b32 a, b; abs.f16x2 a, %1; abs.f16x2 b, %2; max.f16x2 %0, a, b; }" : "=r"(larger) : "r"(a), "r"(b));
  }
  return larger;
}

// The same magnitudes with any signs, which takes one instruction from sm_86 on.
template <DType kType>
__device__ __forceinline__ uint32_t max_abs_any_sign(uint32_t a, uint32_t b) {
  uint32_t larger = 0;
#if __CUDA_ARCH__ >= 860
  if constexpr (kType == DType::kBFloat16) {
    asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  } else {
    asm("max.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  }
#else
  if constexpr (kType == DType::kBFloat16) {
    asm("max.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a & 0x7FFF7FFF), "r"(b & 0x7FFF7FFF));
  } else {
    asm("max.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(a & 0x7FFF7FFF), "r"(b & 0x7FFF7FFF));
  }
#endif
  return larger;
}

// Bytes 0 and 1, then bytes 2 and 3. From sm_89 on.
__device__ __forceinline__ void e4m3x4_to_f16x2(uint32_t bytes, uint32_t& first, uint32_t& second) {
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(first), "=r"(second)
      : "r"(bytes));
}

// Saturates. The first value is in the low byte. From sm_89 on.
__device__ __forceinline__ uint32_t f32x4_to_e4m3x4(const float* values) {
  uint32_t bytes = 0;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return bytes;
}

}  // namespace sparsemla::gpu::ptx
