// The checks that sample and verify share. `requests` is the axis of the parameters: in sample, that of the rows.
#pragma once

#include <cmath>

#include "backends/problems/sample.h"
#include "ops/checker.h"

namespace sparsemla::ops {

template <class T>
RowParameter<T> check_per_row(Checker& check, const char* name, T value, const Tensor& values, DType dtype,
                              const Axis& requests) {
  if (!values.given()) {
    check.require(!std::isnan(value), name, " is NaN, but must be a number");
    return {.value = value};
  }
  const bool per_row = values.rank > 0;
  const CheckedTensor checked =
      per_row ? check.one_per_row(name, values, dtype, requests) : check.input(name, values, dtype, {});
  return {.values = checked.pointer<const T>(), .per_row = per_row};
}

inline RowParameter<float> check_reals(Checker& check, const char* name, const PerRow<float>& given,
                                       const Axis& requests) {
  return check_per_row(check, name, given.value, given.values, DType::kFloat32, requests);
}

AdjustmentsView check_adjustments(Checker& check, const LogitAdjustments& args, Axis& rows, Axis& requests,
                                  int32_t vocabulary);
LogprobsView check_logprobs(Checker& check, const LogprobsArgs& args, const Tensor& logits, const Axis& rows);

// Everything but the logits, the drafts and the tokens that result.
template <class Args>
void check_sampling(Checker& check, const Args& args, Axis& rows, Axis& requests, SampleProblem& problem) {
  problem.top_k = check_per_row(check, "top_k", args.top_k.value, args.top_k.values, DType::kInt32, requests);
  problem.temperature = check_reals(check, "temperature", args.temperature, requests);
  problem.top_p = check_reals(check, "top_p", args.top_p, requests);
  problem.min_p = check_reals(check, "min_p", args.min_p, requests);
  check.require(args.seed.value.has_value() || args.seed.values.given(), "seed is required");
  problem.seed = check_per_row(check, "seed", args.seed.value.value_or(0), args.seed.values, DType::kInt64, requests);
  problem.offset = check_per_row(check, "offset", args.offset.value, args.offset.values, DType::kInt64, requests);
  problem.rule = args.rule;
  check.require(args.rule >= SampleRule::kMinPFirst && args.rule <= SampleRule::kJoint, "rule is ",
                static_cast<int>(args.rule), ", but must be min_p_first, top_p_first or joint");
  problem.adjustments = check_adjustments(check, args.adjustments, rows, requests, problem.vocabulary);
  problem.logprobs = check_logprobs(check, args.logprobs, args.logits, rows);
}

}  // namespace sparsemla::ops
