#include "sparsemla/verify.h"

#include "ops/dispatch.h"
#include "ops/sample_checks.h"

namespace sparsemla {
namespace ops {
namespace {

bool describe(Checker& check, const VerifyArgs& args, SampleProblem& problem) {
  Axis rows = Axis::rows();
  Axis vocabulary{"vocabulary", kMaxColumns};
  Axis offsets{"entries", kMaxRows + 1, 1};
  DraftsView& drafts = problem.drafts;
  problem.logits = check.input("logits", args.logits, kFloats, {rows, vocabulary}).flat_rows();
  drafts.tokens = check.input("drafts", args.drafts, DType::kInt32, {rows}).pointer<const int32_t>();
  drafts.row_offsets = check.input("row_offsets", args.row_offsets, DType::kInt32, {offsets}).pointer<const int32_t>();
  drafts.parents = check.optional_ints("parents", args.parents, rows);
  if (args.draft_probs.given()) {
    drafts.probs =
        check.input("draft_probs", args.draft_probs, DType::kFloat32, {rows, vocabulary}).matrix<const float>();
  }
  if (!check.ok()) return false;
  Axis requests = Axis::fixed("requests", offsets.size - 1, "row_offsets");
  problem.rows = drafts.rows = rows.size;
  problem.vocabulary = vocabulary.size;
  drafts.requests = requests.size;
  check_sampling(check, args, rows, requests, problem);
  drafts.out_tokens = check.output("out_tokens", args.out_tokens, DType::kInt32, {rows}).pointer<int32_t>();
  drafts.out_lengths = check.output("out_lengths", args.out_lengths, DType::kInt32, {requests}).pointer<int32_t>();
  drafts.out_rows = check.output("out_rows", args.out_rows, DType::kInt32, {rows}).pointer<int32_t>();
  drafts.out_valid = check.output("out_valid", args.out_valid, DType::kBool, {requests}).pointer<uint8_t>();
  return drafts.rows > 0 || drafts.requests > 0;
}

constexpr Operation kVerify("verify", describe);

}  // namespace
}  // namespace ops

Status verify(const VerifyArgs& args, const Execution& execution) { return ops::kVerify.run(args, execution); }

Status workspace_size(const VerifyArgs& args, Backend backend, size_t& bytes) {
  return ops::kVerify.workspace_size(args, backend, bytes);
}

}  // namespace sparsemla
