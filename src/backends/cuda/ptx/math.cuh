// Scalar instructions that have no intrinsic, or whose intrinsic adds instructions for subnormals.
#pragma once

#include <cstdint>

namespace sparsemla::gpu::ptx {

__device__ __forceinline__ float exp2_approx(float x) {
  float power = 0.0F;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__device__ __forceinline__ float rcp_approx(float x) {
  float reciprocal = 0.0F;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

// NaN if either is.
__device__ __forceinline__ float max_nan(float a, float b) {
  float larger = 0.0F;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

__device__ __forceinline__ void increment_if_greater(double a, double b, int32_t& count) {
  asm("{ .reg .pred p; setp.gt.f64 p, %1, %2; @p add.s32 %0, %0, 1; }" : "+r"(count) : "d"(a), "d"(b));
}

// `high` plus the carry of a + b.
__device__ __forceinline__ uint32_t add_carry(uint32_t a, uint32_t b, uint32_t high) {
  uint32_t result = 0;
  asm("{ .reg .b32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %3, 0; }" : "=r"(result) : "r"(a), "r"(b), "r"(high));
  return result;
}

// Unlike __byte_perm, a selector digit from 8 up repeats its byte's sign.
template <int kSelector>
__device__ __forceinline__ uint32_t prmt(uint32_t low, uint32_t high = 0) {
  uint32_t bytes = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "n"(kSelector));
  return bytes;
}

// Two permutations of one word.
template <int kFirstSelector, int kSecondSelector>
__device__ __forceinline__ void prmt_twice(uint32_t word, uint32_t& first, uint32_t& second) {
  asm("prmt.b32 %0, %2, 0, %3; prmt.b32 %1, %2, 0, %4;"
      : "=&r"(first), "=r"(second)
      : "r"(word), "n"(kFirstSelector), "n"(kSecondSelector));
}

}  // namespace sparsemla::gpu::ptx
