// sample and verify, which share most of their arguments.
#include <algorithm>
#include <limits>
#include <vector>

#include "core/limits.h"
#include "operation.h"

namespace sparsemla::python {
namespace {

bool is_tensor(const Argument& argument) {
  PyObject* const value = argument.value.ptr();
  if (PyFloat_Check(value) || PyLong_Check(value)) return false;
  if (Framework::of(value) != nullptr) return true;
  if (!argument.is_number()) argument.raise_wrong_class("a number or a tensor");
  return false;
}

PerRow<int32_t> to_counts(Call& call, const Argument& argument) {
  if (argument.is_none()) return {};
  if (is_tensor(argument)) return {.values = call.indices(argument, /*contiguous=*/true)};
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
  return {static_cast<int32_t>(std::clamp<int64_t>(argument.saturated_integer(), 0, kMost))};
}

PerRow<float> to_reals(Call& call, const Argument& argument) {
  if (!is_tensor(argument)) return {argument.real()};
  const View view = call.view(argument);
  if (!view.is("float32") && !view.is("float64") && !view.is("bfloat16") && !view.is("float16")) {
    raise_wrong_dtype(argument, "float32, float64, bfloat16 or float16");
  }
  return {.values = call.contiguous_as(view, DType::kFloat32)};
}

PerRow<uint64_t> to_words(Call& call, const Argument& argument) {
  if (!is_tensor(argument)) return {argument.bits()};
  View view = call.view(argument);
  if (view.is("uint64")) {  // The C++ API takes the same bits as int64.
    view.type = &element_type(DType::kInt64);
    view.tensor.dtype = DType::kInt64;
  }
  if (!view.is("int64") && !view.is("int32") && !view.is("uint32")) {
    raise_wrong_dtype(argument, "int64, uint64, int32 or uint32");
  }
  return {.values = call.contiguous_as(view, DType::kInt64)};
}

SampleRule to_rule(const Argument& rule) {
  using enum SampleRule;
  return rule.choice<SampleRule>({{"min_p_first", kMinPFirst}, {"top_p_first", kTopPFirst}, {"joint", kJoint}});
}

Seed to_seed(Call& call, const Argument& seed) {
  if (seed.is_none()) return call.random_seed();
  const PerRow<uint64_t> words = to_words(call, seed);
  return {words.value, words.values};
}

LogitAdjustments to_adjustments(Call& call, handle bias_tokens, handle bias_values, handle history,
                                handle history_lengths, handle prompt_lengths, handle repetition_penalty,
                                handle frequency_penalty, handle presence_penalty, handle allowed) {
  return EVERY_FIELD(LogitAdjustments,
                     {.bias_tokens = call.optional_indices(ARG(bias_tokens)),
                      .bias_values = call.optional_input(ARG(bias_values), kFloat32),
                      .history = call.optional_indices(ARG(history)),
                      .history_lengths = call.optional_indices(ARG(history_lengths), /*contiguous=*/true),
                      .prompt_lengths = call.optional_indices(ARG(prompt_lengths), /*contiguous=*/true),
                      .repetition_penalty = to_reals(call, ARG(repetition_penalty)),
                      .frequency_penalty = to_reals(call, ARG(frequency_penalty)),
                      .presence_penalty = to_reals(call, ARG(presence_penalty)),
                      .allowed = call.optional_input(ARG(allowed), kInt32)});
}

int logprobs_results(handle logprobs) { return logprobs.is_none() ? 0 : 4; }

// They are a call's last results.
LogprobsArgs logprobs_outputs(Call& call, handle logprobs, handle filtered_logprobs, const std::vector<int64_t>& rows) {
  const bool filtered = ARG(filtered_logprobs).flag();
  if (logprobs.is_none()) return {.filtered = filtered};
  const int32_t top = ARG(logprobs).integer(0, kMaxLogprobs);
  std::vector<int64_t> tops = rows;
  tops.push_back(top);
  return EVERY_FIELD(
      LogprobsArgs,
      {.top = top,
       .filtered = filtered,
       .out_chosen = call.output("chosen", rows, DType::kFloat32, {.types = "float32", .contiguous = true}),
       .out_rank = call.output("rank", rows, DType::kInt32, {.types = "int32", .contiguous = true}),
       .out_top_values = call.output("top_values", tops, DType::kFloat32, kFloat32),
       .out_top_tokens = call.output("top_tokens", tops, DType::kInt32, kInt32)});
}

SampleArgs read_sample(Call& call, handle logits, handle top_k, handle temperature, handle top_p, handle min_p,
                       handle rule, handle seed, handle offset, handle bias_tokens, handle bias_values, handle history,
                       handle history_lengths, handle prompt_lengths, handle repetition_penalty,
                       handle frequency_penalty, handle presence_penalty, handle allowed, handle logprobs,
                       handle filtered_logprobs, handle out) {
  auto args = EVERY_FIELD(SampleArgs, {.logits = call.input(ARG(logits), kAnyFloat),
                                       .top_k = to_counts(call, ARG(top_k)),
                                       .temperature = to_reals(call, ARG(temperature)),
                                       .top_p = to_reals(call, ARG(top_p)),
                                       .min_p = to_reals(call, ARG(min_p)),
                                       .rule = to_rule(ARG(rule)),
                                       .seed = to_seed(call, ARG(seed)),
                                       .offset = to_words(call, ARG(offset)),
                                       .out_tokens = {},
                                       .out_valid = {},
                                       .adjustments = to_adjustments(
                                           call, bias_tokens, bias_values, history, history_lengths, prompt_lengths,
                                           repetition_penalty, frequency_penalty, presence_penalty, allowed),
                                       .logprobs = {}});
  const std::vector<int64_t> rows = leading_shape(logits, args.logits);
  call.expect_outputs(out, 2 + logprobs_results(logprobs));
  args.out_tokens = call.output("tokens", rows, DType::kInt32, {.types = "int32", .contiguous = true});
  args.out_valid = call.output("valid", rows, DType::kBool, {.types = "bool", .contiguous = true});
  args.logprobs = logprobs_outputs(call, logprobs, filtered_logprobs, rows);
  return args;
}

VerifyArgs read_verify(Call& call, handle logits, handle drafts, handle row_offsets, handle parents, handle draft_probs,
                       handle top_k, handle temperature, handle top_p, handle min_p, handle rule, handle seed,
                       handle offset, handle bias_tokens, handle bias_values, handle history, handle history_lengths,
                       handle prompt_lengths, handle repetition_penalty, handle frequency_penalty,
                       handle presence_penalty, handle allowed, handle logprobs, handle filtered_logprobs, handle out) {
  auto args = EVERY_FIELD(VerifyArgs, {.logits = call.input(ARG(logits), kAnyFloat),
                                       .drafts = call.indices(ARG(drafts)),
                                       .row_offsets = call.indices(ARG(row_offsets)),
                                       .parents = call.optional_indices(ARG(parents)),
                                       .draft_probs = call.optional_input(ARG(draft_probs), kFloat32),
                                       .top_k = to_counts(call, ARG(top_k)),
                                       .temperature = to_reals(call, ARG(temperature)),
                                       .top_p = to_reals(call, ARG(top_p)),
                                       .min_p = to_reals(call, ARG(min_p)),
                                       .rule = to_rule(ARG(rule)),
                                       .seed = to_seed(call, ARG(seed)),
                                       .offset = to_words(call, ARG(offset)),
                                       .out_tokens = {},
                                       .out_lengths = {},
                                       .out_rows = {},
                                       .out_valid = {},
                                       .adjustments = to_adjustments(
                                           call, bias_tokens, bias_values, history, history_lengths, prompt_lengths,
                                           repetition_penalty, frequency_penalty, presence_penalty, allowed),
                                       .logprobs = {}});
  const int64_t rows = extent(args.logits, 0);
  const int64_t requests = std::max<int64_t>(extent(args.row_offsets, 0) - 1, 0);
  call.expect_outputs(out, 4 + logprobs_results(logprobs));
  args.out_tokens = call.output("tokens", {rows}, DType::kInt32, kInt32);
  args.out_lengths = call.output("lengths", {requests}, DType::kInt32, kInt32);
  args.out_rows = call.output("rows", {rows}, DType::kInt32, kInt32);
  args.out_valid = call.output("valid", {requests}, DType::kBool, {"bool"});
  args.logprobs = logprobs_outputs(call, logprobs, filtered_logprobs, {rows});
  return args;
}

const Operation<SampleArgs, sample> kSample("sample", read_sample);
const Operation<VerifyArgs, verify> kVerify("verify", read_verify);

}  // namespace
}  // namespace sparsemla::python
