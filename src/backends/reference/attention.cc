#include <algorithm>
#include <cfloat>
#include <cmath>
#include <span>

#include "backends/interruption.h"
#include "backends/reference/kernels.h"
#include "backends/reference/vectors.h"
#include "formats/formats.h"

namespace sparsemla::reference {
namespace {

// The softmax-weighted mean of values that arrive one at a time. Sums are kept relative to the largest logit so far.
class SoftmaxMean {
 public:
  explicit SoftmaxMean(int32_t width = 0) : width_(width) {}

  void add(double logit, const float* value) {
    if (logit == -kInfinity) return;
    if (logit > largest_) {
      const double shrink = std::exp(largest_ - logit);
      total_ *= shrink;
      for (int channel = 0; channel < width_; ++channel) sums_[channel] *= shrink;
      largest_ = logit;
    }
    const double weight = std::exp(logit - largest_);
    total_ += weight;
    for (int channel = 0; channel < width_; ++channel) sums_[channel] += weight * value[channel];
  }

  float largest() const { return std::isnan(total_) ? kNaN : saturated(largest_); }
  float lse() const { return saturated(largest_ + std::log(total_)); }

  // The head's sink, if there is one, takes its share of the weight. `gates` may be null.
  void store(void* out, DType dtype, const float* sinks, int32_t head, const float* gates = nullptr) const {
    const double denominator = total_ + (sinks != nullptr ? std::exp(sinks[head] - largest_) : 0.0);
    for (int channel = 0; channel < width_; ++channel) {
      double mean = sums_[channel] / denominator;
      if (gates != nullptr) mean /= 1.0 + std::exp(-double{gates[channel]});
      store_float(out, dtype, channel, total_ == 0.0 ? 0.0F : static_cast<float>(mean));
    }
  }

 private:
  // An infinite lse would mark the result as empty.
  static float saturated(double logit) {
    return static_cast<float>(std::isfinite(logit) ? std::clamp<double>(logit, -FLT_MAX, FLT_MAX) : logit);
  }

  int32_t width_;
  double largest_ = -kInfinity;
  double total_ = 0.0;
  double sums_[formats::kWidestEntry] = {};
};

struct Head {
  int32_t number = 0;
  float query[formats::kWidestEntry] = {};
  SoftmaxMean mean;
};

// So many heads share the decoding of each key.
constexpr int32_t kHeadsAtOnce = 16;

void load_query(const GroupedAttentionProblem& problem, int32_t row, Head& head) {
  const HeadShape shape = problem.head_shape();
  load_floats(problem.q_latent.row(row, head.number), problem.dtype, shape.value_width, head.query);
  if (shape.rope_width() == 0) return;
  load_floats(problem.q_rope.row(row, head.number), problem.dtype, shape.rope_width(), head.query + shape.value_width);
}

double capped(double logit, double softcap) { return softcap > 0 ? softcap * std::tanh(logit / softcap) : logit; }

void attend(const GroupedAttentionProblem& problem, const HeadKeys& keys, const masks::MaskView& mask,
            const Token& token, std::span<Head> heads) {
  const int32_t row = token.row();
  const int32_t places = keys.list_length(token.request, row);
  const CacheView key_cache = keys.key_cache();
  const CacheView value_cache = keys.value_cache();
  for (int32_t place = 0; place < places; ++place) {
    InterruptScope::poll_at(place);
    const int32_t index = keys.index_at(row, place);
    const Entry entry = keys.entry(token.request, index);
    if (!entry.valid() || !mask.shows(problem.batch, token, index)) continue;
    float key[formats::kWidestEntry];
    float value[formats::kWidestEntry];
    load_entry(key_cache, entry, key);
    if (keys.has_values()) load_entry(value_cache, entry, value);
    for (Head& head : heads) {
      const float bias = mask.bias(mask.bias_place(token, index), head.number);
      if (bias == -kInfinity) continue;
      const double product = problem.scale * dot(head.query, key, problem.width);
      head.mean.add(capped(product, problem.softcap) + bias, keys.has_values() ? value : key);
    }
  }
}

void store_results(const GroupedAttentionProblem& problem, int32_t row, const Head& head) {
  const AnyRows& gate = problem.gate;
  const bool gated = gate.data != nullptr;
  float gates[formats::kWidestEntry];
  if (gated) load_floats(gate.row(row, head.number), gate.dtype, problem.head_shape().value_width, gates);
  head.mean.store(problem.out.row(row, head.number), problem.dtype, problem.sinks, head.number,
                  gated ? gates : nullptr);
  problem.lse.row(row)[head.number] = head.mean.lse();
  if (problem.max_logits.data != nullptr) problem.max_logits.row(row)[head.number] = head.mean.largest();
}

void attend_with(const GroupedAttentionProblem& problem, int32_t row, Range numbers) {
  const int32_t key_head = numbers.begin / problem.group_size();
  Head storage[kHeadsAtOnce];
  const std::span<Head> heads(storage, numbers.size());
  for (Head& head : heads) {
    head.number = numbers.begin++;
    head.mean = SoftmaxMean(problem.head_shape().value_width);
    load_query(problem, row, head);
  }
  const Token token = problem.token(row);
  if (problem.overruns(token, key_head)) {
    for (Head& head : heads) head.mean.add(kNaN, head.query);
  } else if (!token.is_padding()) {
    attend(problem, problem.keys_of(key_head), problem.mask, token, heads);
    attend(problem, problem.extra_of(key_head), masks::MaskView(), token, heads);
  }
  for (const Head& head : heads) store_results(problem, row, head);
}

}  // namespace

void attend_with_heads(const GroupedAttentionProblem& problem, int32_t row, Range heads) {
  for (; !heads.empty(); heads.begin += kHeadsAtOnce) {
    attend_with(problem, row, heads.intersect({0, heads.begin + kHeadsAtOnce}));
  }
}

// Splits change only the rounding, so there are none here.
Status attention(const GroupedAttentionProblem& problem, const Launch& /*launch*/) {
  for (int32_t row = 0; row < problem.rows; ++row) {
    for (int32_t key_head = 0; key_head < problem.key_heads(); ++key_head) {
      InterruptScope::poll();
      attend_with_heads(problem, row, problem.group(key_head));
    }
  }
  return {};
}

// A part's lse is the logit of its mean.
void merge_attention_row(const MergeAttentionProblem& problem, int32_t row) {
  for (int32_t head = 0; head < problem.heads; ++head) {
    SoftmaxMean mean(problem.value_width);
    for (int32_t part = 0; part < problem.parts; ++part) {
      const float lse = problem.lses.row(part, row)[head];
      if (std::isinf(lse)) continue;  // An empty part, which FlashMLA marks with +inf.
      float value[formats::kWidestEntry];
      load_floats(problem.outs.row(part, row, head), problem.outs.dtype, problem.value_width, value);
      mean.add(lse, value);
    }
    mean.store(problem.out.row(row, head), problem.out.dtype, problem.sinks, head);
    problem.lse.row(row)[head] = mean.lse();
  }
}

Status merge_attention(const MergeAttentionProblem& problem, const Launch& /*launch*/) {
  for (int32_t row = 0; row < problem.rows; ++row) {
    InterruptScope::poll();
    merge_attention_row(problem, row);
  }
  return {};
}

}  // namespace sparsemla::reference
