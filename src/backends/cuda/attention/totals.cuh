// The end of a softmax, whether one block saw all the keys or parts were merged.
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
inline constexpr float kNoReference = -FLT_MAX;

// A line's reference moves only when a weight would pass 2 to this power, since f16 ends just below 2^16.
inline constexpr float kLargestWeightLog = 15.0F;

// 2^24 such weights add up to less than 2^40. So much is taken off the weights of bf16 values, and off the masses that
// the merge multiplies values by, so that no sum of finite values overflows.
inline constexpr int kWeightShift = 40;

// Rounding toward zero turns an overflow into the largest float, at no cost. Infinities and NaN stay.
__device__ __forceinline__ float saturating_mul(float a, float b) { return __fmul_rz(a, b); }
__device__ __forceinline__ float saturating_fma(float a, float b, float c) { return __fmaf_rz(a, b, c); }

// Where a reference moves to. The `top` logit usually gets the weight 2^3, which leaves room for larger ones to come.
// One far above the `typical` logits gets up to 2^15, so that theirs stay above 2^-12, where f16 holds them: an
// attention sink has nearly all of the weight but no value. Rounding up keeps the bound where logits are too large to
// be exact.
__device__ __forceinline__ float fresh_reference(float top, float typical) {
  // A whole exponent makes the largest weight exact.
  const float top_weight_log = fminf(fmaxf(rintf(top - typical) - 12.0F, 3.0F), kLargestWeightLog);
  return __fadd_ru(top, -top_weight_log);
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
__device__ __forceinline__ float output_factor(float sink, const SoftmaxTotals& totals) {
  return totals.mass == 0.0F
             ? 0.0F
             : reciprocal_or_zero(totals.mass + ptx::exp2_approx(fmaf(sink, kLog2E, -totals.reference)));
}

// A saturated logit stays so.
__device__ __forceinline__ float to_base_e(float logit) { return fabsf(logit) == FLT_MAX ? logit : logit * kLn2; }

__device__ __forceinline__ void store_totals(const AttentionProblem& problem, int32_t row, int32_t head,
                                             const SoftmaxTotals& totals) {
  // The mass's exponent often cancels most of the reference, so it is added before the logarithm is rounded.
  const int exponent = min(static_cast<int>(__float_as_uint(totals.mass) >> 23) - 127, 126);
  const float log_mass = log2f(totals.mass * power_of_two(-exponent));
  problem.lse.row(row)[head] = to_base_e(totals.reference + static_cast<float>(exponent) + log_mass);
  if (problem.max_logits.data == nullptr) return;
  problem.max_logits.row(row)[head] = isnan(totals.mass) ? kNaN : to_base_e(totals.peak);
}

__device__ __forceinline__ bool is_stored(const Params& params, const WorkItem& item, int32_t line) {
  return line < item.tokens * params.problem.heads && !item.is_rehearsal();
}

// Where one line of an item goes: its slot, in f32, or else the output. Null if nowhere.
__device__ __forceinline__ std::byte* line_channels(const Params& params, const WorkItem& item, int32_t line) {
  if (!is_stored(params, item, line)) return nullptr;
  if (item.slot != kNoSlot) {
    return reinterpret_cast<std::byte*>(params.partials.values +
                                        params.partials.line(item.slot, line) * kMlaHead.value_width);
  }
  return reinterpret_cast<std::byte*>(
      params.problem.out.row(item.first_row + params.heads.quotient(line), params.heads.remainder(line)));
}

// A partial result leaves the sink to the merge.
__device__ __forceinline__ float line_sink(const Params& params, const WorkItem& item, int32_t line) {
  return item.slot != kNoSlot ? -kInfinity : head_sink(params.problem, params.heads.remainder(line));
}

__device__ __forceinline__ void store_line_totals(const Params& params, const WorkItem& item, int32_t line,
                                                  const SoftmaxTotals& totals) {
  if (!is_stored(params, item, line)) return;
  if (item.slot != kNoSlot) {
    params.partials.totals[params.partials.line(item.slot, line)] = totals;
  } else {
    store_totals(params.problem, item.first_row + params.heads.quotient(line), params.heads.remainder(line), totals);
  }
}

}  // namespace sparsemla::gpu::attention
