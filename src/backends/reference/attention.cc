#include <algorithm>
#include <cmath>
#include <new>
#include <span>

#include "backends/reference/kernels.h"
#include "backends/reference/vectors.h"

namespace sparsemla::reference {
namespace {

// The softmax-weighted mean of values that arrive one at a time. Sums are kept relative to the largest logit so far.
class SoftmaxMean {
 public:
  void add(double logit, const float* value) {
    if (logit == -kInfinity) return;
    if (logit > largest_) {
      const double shrink = std::exp(largest_ - logit);
      total_ *= shrink;
      for (double& sum : sums_) sum *= shrink;
      largest_ = logit;
    }
    const double weight = std::exp(logit - largest_);
    total_ += weight;
    for (int channel = 0; channel < kValueChannels; ++channel) sums_[channel] += weight * value[channel];
  }

  float largest() const { return static_cast<float>(largest_); }
  float lse() const { return static_cast<float>(largest_ + std::log(total_)); }

  // The head's sink, if there is one, takes its share of the weight.
  void store(void* out, DType dtype, const float* sinks, int32_t head) const {
    const double denominator = total_ + (sinks != nullptr ? std::exp(sinks[head] - largest_) : 0.0);
    for (int channel = 0; channel < kValueChannels; ++channel) {
      store_float(out, dtype, channel, total_ == 0.0 ? 0.0F : static_cast<float>(sums_[channel] / denominator));
    }
  }

 private:
  double largest_ = -kInfinity;
  double total_ = 0.0;
  double sums_[kValueChannels] = {};
};

struct Head {
  float query[kMaxWidth] = {};
  SoftmaxMean mean;
};

std::span<Head> load_heads(const AttentionProblem& problem, int32_t row, std::byte* workspace) {
  auto* heads = reinterpret_cast<Head*>(workspace);
  for (int32_t head = 0; head < problem.heads; ++head) {
    float* query = (new (heads + head) Head)->query;
    load_floats(problem.q_latent.row(row, head), problem.dtype, kValueChannels, query);
    if (problem.width > kValueChannels) {
      load_floats(problem.q_rope.row(row, head), problem.dtype, kRopeChannels, query + kValueChannels);
    }
  }
  return {heads, static_cast<size_t>(problem.heads)};
}

void attend(const AttentionProblem& problem, const KeysView& keys, const masks::MaskView& mask, const Token& token,
            std::span<Head> heads) {
  const int32_t row = token.row();
  const int32_t places = keys.list_length(token.request, row);
  for (int32_t place = 0; place < places; ++place) {
    const int32_t index = keys.index_at(row, place);
    const Entry entry = keys.entry(token.request, index);
    if (!entry.valid() || !mask.shows(problem.batch, token, index)) continue;
    float key[kMaxWidth];
    load_entry(keys.cache, entry, key);
    for (int32_t head = 0; head < problem.heads; ++head) {
      const float bias = mask.bias(row, token.position(), head, index);
      if (bias == -kInfinity) continue;
      heads[head].mean.add(problem.scale * dot(heads[head].query, key, problem.width) + bias, key);
    }
  }
}

}  // namespace

size_t attention_workspace(const AttentionProblem& problem, int /*device*/) { return problem.heads * sizeof(Head); }

// Splits change only the rounding, so there are none here.
Status attention(const AttentionProblem& problem, const Launch& launch) {
  const masks::MaskView no_mask;
  for (int32_t row = 0; row < problem.rows; ++row) {
    const std::span<Head> heads = load_heads(problem, row, launch.workspace);
    const Token token = problem.token(row);
    if (!token.is_padding()) {
      attend(problem, problem.keys, problem.mask, token, heads);
      attend(problem, problem.extra, no_mask, token, heads);
    }
    for (int32_t head = 0; head < problem.heads; ++head) {
      const SoftmaxMean& mean = heads[head].mean;
      mean.store(problem.out.row(row, head), problem.dtype, problem.sinks, head);
      problem.lse.row(row)[head] = mean.lse();
      if (problem.max_logits.data != nullptr) problem.max_logits.row(row)[head] = mean.largest();
    }
  }
  return {};
}

// A part's lse is the logit of its mean.
void merge_attention_row(const MergeAttentionProblem& problem, int32_t row) {
  for (int32_t head = 0; head < problem.heads; ++head) {
    SoftmaxMean mean;
    for (int32_t part = 0; part < problem.parts; ++part) {
      const float lse = problem.lses.row(part, row)[head];
      if (std::isinf(lse)) continue;  // An empty part, which FlashMLA marks with +inf.
      float value[kValueChannels];
      load_floats(problem.outs.row(part, row, head), problem.outs.dtype, kValueChannels, value);
      mean.add(lse, value);
    }
    mean.store(problem.out.row(row, head), problem.out.dtype, problem.sinks, head);
    problem.lse.row(row)[head] = mean.lse();
  }
}

Status merge_attention(const MergeAttentionProblem& problem, const Launch& /*launch*/) {
  for (int32_t row = 0; row < problem.rows; ++row) merge_attention_row(problem, row);
  return {};
}

}  // namespace sparsemla::reference
