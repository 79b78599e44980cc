// The end of a softmax, whether one CTA saw all the keys or splits were combined.
#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/params.h"
#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace sparsemla::gpu::attention {

inline constexpr float kLn2 = 0.6931471805599453F;

// Finite, so that subtracting it from a hidden key's -inf gives no NaN.
inline constexpr float kNoRowMax = -FLT_MAX;

// A Q row's row_max moves only when a prob would pass 2 to this power, since f16 ends just below 2^16.
inline constexpr float kMaxProbLog = 15.0F;

// 2^24 such probs add up to less than 2^40. So much is taken off the probs of bf16 values, and off the row sums that
// the combine multiplies values by, so that no sum of finite values overflows.
inline constexpr int kProbShift = 40;

// Rounding toward zero turns an overflow into the largest float, at no cost. Infinities and NaN stay.
__device__ __forceinline__ float saturating_mul(float a, float b) { return __fmul_rz(a, b); }
__device__ __forceinline__ float saturating_fma(float a, float b, float c) { return __fmaf_rz(a, b, c); }

// Where a row_max moves to. The `top` logit usually gets the prob 2^3, which leaves room for larger ones to come.
// One far above the `typical` logits gets up to 2^15, so that theirs stay above 2^-12, where f16 holds them: an
// attention sink has nearly all of the prob but no value. Rounding up keeps the bound where logits are too large to
// be exact.
__device__ __forceinline__ float new_row_max(float top, float typical) {
  // A whole exponent makes the largest prob exact.
  const float top_prob_log = fminf(fmaxf(rintf(top - typical) - 12.0F, 3.0F), kMaxProbLog);
  return __fadd_ru(top, -top_prob_log);
}

// Over a whole warp, and not for NaN. One instruction compares integers, where shuffles would take five trips.
__device__ __forceinline__ float largest_in_warp(float value) {
  const auto flip_negative = [](int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); };
  return __int_as_float(flip_negative(__reduce_max_sync(kAllLanes, flip_negative(__float_as_int(value)))));
}

// An exact division would be a function call, across which the tensor cores' work cannot stay in flight.
__device__ __forceinline__ float reciprocal_or_zero(float x) { return x == 0.0F ? 0.0F : __fdividef(1.0F, x); }

__device__ __forceinline__ float head_sink(const AttentionProblem& problem, int32_t head) {
  return problem.sinks != nullptr ? problem.sinks[head] : -kInfinity;
}

// What turns a head's weighted sum into its output.
__device__ __forceinline__ float output_factor(float sink, const SoftmaxState& state) {
  return state.row_sum == 0.0F
             ? 0.0F
             : reciprocal_or_zero(state.row_sum + ptx::exp2_approx(fmaf(sink, kLog2E, -state.row_max)));
}

// A saturated logit stays so.
__device__ __forceinline__ float to_base_e(float logit) { return fabsf(logit) == FLT_MAX ? logit : logit * kLn2; }

__device__ __forceinline__ void store_lse(const AttentionProblem& problem, int32_t row, int32_t head,
                                          const SoftmaxState& state) {
  // The row_sum's exponent often cancels most of the row_max, so it is added before the logarithm is rounded.
  const int exponent = min(static_cast<int>(__float_as_uint(state.row_sum) >> 23) - 127, 126);
  const float log_row_sum = log2f(state.row_sum * power_of_two(-exponent));
  problem.lse.row(row)[head] = to_base_e(state.row_max + static_cast<float>(exponent) + log_row_sum);
  if (problem.max_logits.data == nullptr) return;
  problem.max_logits.row(row)[head] = isnan(state.row_sum) ? kNaN : to_base_e(state.max_logit);
}

__device__ __forceinline__ bool is_stored(const Params& params, const WorkItem& item, int32_t q_row) {
  return q_row < item.tokens * params.problem.heads && !item.is_warm_up();
}

// Where one Q row of an item goes: its partial, in f32, or else the output. Null if nowhere.
__device__ __forceinline__ std::byte* output_channels(const Params& params, const WorkItem& item, int32_t q_row) {
  if (!is_stored(params, item, q_row)) return nullptr;
  if (item.partial != kNoPartial) {
    return reinterpret_cast<std::byte*>(params.partials.values +
                                        params.partials.q_row(item.partial, q_row) * kMlaHead.value_width);
  }
  return reinterpret_cast<std::byte*>(
      params.problem.out.row(item.first_row + params.heads.quotient(q_row), params.heads.remainder(q_row)));
}

// A partial result leaves the sink to the combine.
__device__ __forceinline__ float output_sink(const Params& params, const WorkItem& item, int32_t q_row) {
  return item.partial != kNoPartial ? -kInfinity : head_sink(params.problem, params.heads.remainder(q_row));
}

__device__ __forceinline__ void store_softmax_state(const Params& params, const WorkItem& item, int32_t q_row,
                                                    const SoftmaxState& state) {
  if (!is_stored(params, item, q_row)) return;
  if (item.partial != kNoPartial) {
    params.partials.states[params.partials.q_row(item.partial, q_row)] = state;
  } else {
    store_lse(params.problem, item.first_row + params.heads.quotient(q_row), params.heads.remainder(q_row), state);
  }
}

}  // namespace sparsemla::gpu::attention
