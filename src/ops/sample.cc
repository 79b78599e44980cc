#include <cmath>

#include "ops/dispatch.h"
#include "sparsemla/sample.h"

namespace sparsemla {
namespace ops {
namespace {

template <class T>
RowParameter<T> check_per_row(Checker& check, const char* name, T value, const Tensor& values, DType dtype,
                              const Axis& rows) {
  if (!values.given()) {
    check.require(!std::isnan(value), name, " is NaN, but must be a number");
    return {.value = value};
  }
  const bool per_row = values.rank > 0;
  const CheckedTensor checked =
      per_row ? check.one_per_row(name, values, dtype, rows) : check.input(name, values, dtype, {});
  return {.values = checked.pointer<const T>(), .per_row = per_row};
}

bool describe(Checker& check, const SampleArgs& args, SampleProblem& problem) {
  Axis rows = Axis::rows();
  Axis vocabulary{"vocabulary", kMaxColumns};
  problem.logits = check.flat_input("logits", args.logits, kFloats, rows, vocabulary).flat_rows();
  problem.rows = rows.size;
  problem.vocabulary = vocabulary.size;
  problem.top_k = check_per_row(check, "top_k", args.top_k.value, args.top_k.values, DType::kInt32, rows);
  problem.temperature =
      check_per_row(check, "temperature", args.temperature.value, args.temperature.values, DType::kFloat32, rows);
  problem.top_p = check_per_row(check, "top_p", args.top_p.value, args.top_p.values, DType::kFloat32, rows);
  problem.min_p = check_per_row(check, "min_p", args.min_p.value, args.min_p.values, DType::kFloat32, rows);
  check.require(args.seed.value.has_value() || args.seed.values.given(), "seed is required");
  problem.seed = check_per_row(check, "seed", args.seed.value.value_or(0), args.seed.values, DType::kInt64, rows);
  problem.offset = check_per_row(check, "offset", args.offset.value, args.offset.values, DType::kInt64, rows);
  problem.rule = args.rule;
  check.require(args.rule >= SampleRule::kMinPFirst && args.rule <= SampleRule::kJoint, "rule is ",
                static_cast<int>(args.rule), ", but must be min_p_first, top_p_first or joint");
  problem.out_tokens = check.one_per_row("out_tokens", args.out_tokens, DType::kInt32, rows).pointer<int32_t>();
  problem.out_valid = check.one_per_row("out_valid", args.out_valid, DType::kBool, rows).pointer<uint8_t>();
  check.mark_written(args.out_tokens);
  check.mark_written(args.out_valid);
  return problem.rows > 0;
}

constexpr Operation kSample("sample", describe);

}  // namespace
}  // namespace ops

Status sample(const SampleArgs& args, const Execution& execution) { return ops::kSample.run(args, execution); }

Status workspace_size(const SampleArgs& args, Backend backend, size_t& bytes) {
  return ops::kSample.workspace_size(args, backend, bytes);
}

}  // namespace sparsemla
