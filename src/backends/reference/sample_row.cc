#include "backends/reference/sample_row.h"

#include <algorithm>
#include <cmath>

namespace sparsemla::reference {
namespace {

// Set beside a token's occurrences once it has been adjusted. No count reaches it.
constexpr uint32_t kAdjusted = 1U << 30;

// Calls visit(token, in_prompt) for the tokens that the row's penalties count.
template <class Visit>
void for_each_penalised(const SampleProblem& problem, int32_t row, const RowPlace& place, const Visit& visit) {
  if (!problem.adjustments.penalties_of(place.request).any()) return;
  const History history = problem.adjustments.history_of(place.request);
  const auto offer = [&](int32_t token, bool in_prompt) {
    if (problem.is_token(token)) visit(token, in_prompt);
  };
  for (int32_t at = 0; at < history.length; ++at) offer(history.tokens[at], at < history.prompt_length);
  for (int32_t left = place.depth; left > 0 && row >= 0; --left, row = problem.drafts.parent_of(row, place)) {
    offer(problem.drafts.tokens[row], false);
  }
}

}  // namespace

void adjust_logits(const SampleProblem& problem, int32_t row, const RowPlace& place, float* values,
                   uint32_t* occurrences) {
  const AdjustmentsView& adjustments = problem.adjustments;
  const std::byte* logits = problem.logits.row(row);
  for (int32_t token = 0; token < problem.vocabulary; ++token) {
    values[token] = load_float(logits, problem.logits.dtype, token);
  }
  std::fill_n(occurrences, problem.vocabulary, 0);
  for_each_penalised(problem, row, place, [&](int32_t token, bool in_prompt) {
    occurrences[token] = in_prompt ? occurrences[token] | kInPrompt : occurrences[token] + 1;
  });

  const Penalties penalties = adjustments.penalties_of(place.request);
  const auto adjust_once = [&](int32_t token, float bias) {
    if ((occurrences[token] & kAdjusted) != 0) return;
    values[token] = adjusted_logit(values[token], bias, occurrences[token], penalties);
    occurrences[token] |= kAdjusted;
  };
  for (int32_t at = adjustments.bias_columns - 1; at >= 0; --at) {
    const int32_t token = adjustments.bias_tokens_of(place.request)[at];
    if (problem.is_token(token)) adjust_once(token, adjustments.bias_values_of(place.request)[at]);
  }
  for_each_penalised(problem, row, place, [&](int32_t token, bool /*in_prompt*/) { adjust_once(token, 0.0F); });

  if (const uint32_t* allowed = adjustments.allowed_of(row)) {
    for (int32_t token = 0; token < problem.vocabulary; ++token) {
      values[token] = (allowed[token / 32] >> (token % 32) & 1) != 0 ? values[token] : -kInfinity;
    }
  }
}

double Distribution::weight(int32_t token) const {
  const float value = logit(token);
  return has(token, value) && (best != kInfinity || value == best) ? std::exp(log_weight(value)) : 0.0;
}

double Distribution::total_weight() const {
  double total = 0.0;
  for (int32_t token = 0; token < vocabulary; ++token) total += weight(token);
  return total;
}

// After any number of refusals a token has max(weight - taken * q, 0) left, so one number describes the residual.
int32_t sample_by_rejection(const SampleProblem& problem, int32_t row, const RowPlace& place,
                            const Distribution& target, int32_t drawn) {
  const DraftsView& drafts = problem.drafts;
  int32_t child = drafts.next_child(row, row, place);
  if (child == place.end_row) return drawn;
  double taken = 0.0;
  const auto residual = [&](int32_t token) {
    return std::max(target.weight(token) - taken * as_probability(drafts.probs.row(row)[token]), 0.0);
  };
  const auto uniform = [&](uint32_t stream) {
    return std::ldexp(problem.draw(place.request, place.depth, stream), -31);
  };

  double total = target.total_weight();
  for (uint32_t stream = kFirstChildStream; child < place.end_row; child = drafts.next_child(row, child, place)) {
    const int32_t draft = drafts.tokens[child];
    const double bar = uniform(stream++) * total;
    if (!problem.is_token(draft)) continue;
    if (bar * as_probability(drafts.probs.row(row)[draft]) < residual(draft)) return draft;
    taken += total;
    total = 0.0;
    for (int32_t token = 0; token < problem.vocabulary; ++token) total += residual(token);
  }
  const double wanted = uniform(kResidualStream) * total;
  double sum = 0.0;
  for (int32_t token = 0; token < problem.vocabulary; ++token) {
    sum += residual(token);
    if (sum > 0.0 && sum >= wanted) return token;
  }
  return drawn;
}

void write_logprobs(const LogprobsView& out, int32_t row, const Distribution& distribution, double total_weight,
                    int32_t token) {
  // The best logits so far are kept in order in the results themselves.
  float* top_values = out.top_values_of(row);
  int32_t* top_tokens = out.top_tokens_of(row);
  std::fill_n(top_values, out.top, -kInfinity);
  const float chosen = distribution.logit(token);
  int32_t rank = 0;
  for (int32_t other = 0; other < distribution.vocabulary; ++other) {
    const float value = distribution.logit(other);
    rank += value > chosen || (value == chosen && other <= token) ? 1 : 0;
    if (out.top == 0 || !(value > top_values[out.top - 1]) || !distribution.has(other, value)) continue;
    int32_t at = out.top - 1;
    for (; at > 0 && value > top_values[at - 1]; --at) {
      top_values[at] = top_values[at - 1];
      top_tokens[at] = top_tokens[at - 1];
    }
    top_values[at] = value;
    top_tokens[at] = other;
  }
  const auto logprob = [&](float value) {
    const bool weighs = value != -kInfinity && (distribution.best != kInfinity || value == kInfinity);
    return weighs ? static_cast<float>(distribution.log_weight(value) - std::log(total_weight)) : -kInfinity;
  };
  for (int32_t at = 0; at < out.top; ++at) out.write_top(row, at, logprob(top_values[at]), top_tokens[at]);
  out.chosen[row] = logprob(chosen);
  out.rank[row] = rank;
}

void follow_paths(const DraftsView& drafts, const int32_t* drawn) {
  for (int32_t index = 0; index < std::max(drafts.rows, drafts.requests); ++index) drafts.write_results(index, drawn);
}

}  // namespace sparsemla::reference
