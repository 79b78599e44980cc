#include "ops/sample_checks.h"

namespace sparsemla::ops {
namespace {

void check_bias(Checker& check, const LogitAdjustments& args, Axis& requests, AdjustmentsView& view) {
  if (!args.bias_tokens.given() && !args.bias_values.given()) return;
  check.require(args.bias_tokens.given() && args.bias_values.given(), "bias_tokens and bias_values need each other");
  Axis columns = Axis::columns();
  view.bias_tokens = check.flat_input("bias_tokens", args.bias_tokens, DType::kInt32, requests, columns).flat_rows();
  view.bias_values = check.flat_input("bias_values", args.bias_values, DType::kFloat32, requests, columns).flat_rows();
  view.bias_columns = columns.size;
}

void check_penalties(Checker& check, const LogitAdjustments& args, Axis& requests, AdjustmentsView& view) {
  const bool has_history = args.history.given();
  if (has_history) {
    Axis columns = Axis::columns();
    view.history = check.flat_input("history", args.history, DType::kInt32, requests, columns).flat_rows();
    view.history_columns = columns.size;
  }
  const auto lengths = [&](const char* name, const Tensor& tensor) -> const int32_t* {
    if (!tensor.given()) return nullptr;
    check.require(has_history, name, " needs history");
    return check.one_per_row(name, tensor, DType::kInt32, requests).pointer<const int32_t>();
  };
  const auto penalty = [&](const char* name, const PerRow<float>& given, float neutral) {
    const RowParameter<float> checked = check_reals(check, name, given, requests);
    check.require(has_history || (!given.values.given() && given.value == neutral), name, " needs history");
    return checked;
  };
  view.history_lengths = lengths("history_lengths", args.history_lengths);
  view.prompt_lengths = lengths("prompt_lengths", args.prompt_lengths);
  view.repetition = penalty("repetition_penalty", args.repetition_penalty, 1.0F);
  view.frequency = penalty("frequency_penalty", args.frequency_penalty, 0.0F);
  view.presence = penalty("presence_penalty", args.presence_penalty, 0.0F);
  check.require(args.repetition_penalty.values.given() || args.repetition_penalty.value > 0.0F,
                "repetition_penalty must be above 0; 1 turns it off");
}

}  // namespace

AdjustmentsView check_adjustments(Checker& check, const LogitAdjustments& args, Axis& rows, Axis& requests,
                                  int32_t vocabulary) {
  AdjustmentsView view;
  check_bias(check, args, requests, view);
  check_penalties(check, args, requests, view);
  if (args.allowed.given()) {
    Axis words = Axis::columns();
    view.allowed = check.flat_input("allowed", args.allowed, DType::kInt32, rows, words).flat_rows();
    check.require(words.size == ceil_div(vocabulary, 32), "allowed has ", words.size,
                  " words a row, but a vocabulary of ", vocabulary, " needs ", ceil_div(vocabulary, 32));
  }
  return view;
}

LogprobsView check_logprobs(Checker& check, const LogprobsArgs& args, const Tensor& logits, const Axis& rows) {
  if (!args.top.has_value()) {
    check.require(!args.filtered, "filtered_logprobs needs logprobs");
    check.require(!args.out_chosen.given() && !args.out_rank.given() && !args.out_top_values.given() &&
                      !args.out_top_tokens.given(),
                  "logprobs has outputs, but logprobs.top is not set");
    return {};
  }
  const int32_t top = check.parameter("logprobs", *args.top, 0, kMaxLogprobs);
  if (!check.ok()) return {};
  const LogprobsView view{
      .top = top,
      .filtered = args.filtered,
      .chosen = check.one_per_row("out_chosen", args.out_chosen, DType::kFloat32, rows).pointer<float>(),
      .rank = check.one_per_row("out_rank", args.out_rank, DType::kInt32, rows).pointer<int32_t>(),
      .top_values = check.flat_output("out_top_values", args.out_top_values, DType::kFloat32, logits, top).flat_rows(),
      .top_tokens = check.flat_output("out_top_tokens", args.out_top_tokens, DType::kInt32, logits, top).flat_rows()};
  check.mark_written(args.out_chosen);
  check.mark_written(args.out_rank);
  return view;
}

}  // namespace sparsemla::ops
