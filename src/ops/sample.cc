#include "sparsemla/sample.h"

#include "ops/dispatch.h"
#include "ops/sample_checks.h"

namespace sparsemla {
namespace ops {
namespace {

bool describe(Checker& check, const SampleArgs& args, SampleProblem& problem) {
  Axis rows = Axis::rows();
  Axis vocabulary{"vocabulary", kMaxColumns};
  problem.logits = check.flat_input("logits", args.logits, kFloats, rows, vocabulary).flat_rows();
  problem.rows = rows.size;
  problem.vocabulary = vocabulary.size;
  check_sampling(check, args, rows, rows, problem);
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
