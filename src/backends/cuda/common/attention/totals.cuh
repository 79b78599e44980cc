// The end of a softmax, whether one block saw all the keys or parts were merged.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/params.h"

namespace sparsemla::gpu::attention {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

// Finite, so that subtracting it from a hidden key's -inf gives no NaN.
inline constexpr float kNoReference = -3.0e38F;

__device__ __forceinline__ float fast_exp2(float x) {
  float power = 0.0F;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// An exact division would be a function call, across which the tensor cores' work cannot stay in flight.
__device__ __forceinline__ float reciprocal_or_zero(float x) { return x == 0.0F ? 0.0F : __fdividef(1.0F, x); }

// What turns a head's weighted sum into its output.
__device__ __forceinline__ float output_factor(const AttentionProblem& problem, int32_t head,
                                               const SoftmaxTotals& totals) {
  if (totals.mass == 0.0F) return 0.0F;
  const float sink = problem.sinks != nullptr ? fast_exp2(fmaf(problem.sinks[head], kLog2E, -totals.reference)) : 0.0F;
  return reciprocal_or_zero(totals.mass + sink);
}

__device__ __forceinline__ void store_totals(const AttentionProblem& problem, int32_t row, int32_t head,
                                             const SoftmaxTotals& totals) {
  problem.lse.row(row)[head] = (totals.reference + log2f(totals.mass)) * kLn2;
  if (problem.max_logits.data != nullptr) problem.max_logits.row(row)[head] = totals.peak * kLn2;
}

}  // namespace sparsemla::gpu::attention
