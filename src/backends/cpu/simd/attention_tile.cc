#include "backends/cpu/simd/attention_tile.h"

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/attention_tile.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsemla::cpu::HWY_NAMESPACE {

HWY_INLINE Floats exp_of(Floats x) { return exp2_of(hn::Mul(x, splat(std::numbers::log2e_v<float>))); }

// cap * tanh(x / cap), to a relative error of 1e-6. The quotient of exponentials cancels near 0, so the Taylor series
// serves there.
HWY_INLINE Floats capped(Floats x, float cap) {
  const Floats one = splat(1.0F);
  const Floats size = hn::Abs(hn::Mul(x, splat(1.0F / cap)));
  const Floats square = hn::Mul(size, size);
  Floats series = hn::MulAdd(splat(62.0F / 2835), square, splat(-17.0F / 315));
  series = hn::MulAdd(series, square, splat(2.0F / 15));
  series = hn::MulAdd(series, square, splat(-1.0F / 3));
  series = hn::MulAdd(series, square, one);
  const Floats decay = exp_of(hn::Mul(size, splat(-2.0F)));
  const Floats quotient = hn::Div(hn::Sub(one, decay), hn::Add(one, decay));
  return hn::IfThenElse(hn::Lt(size, splat(0.25F)), hn::Mul(x, series), hn::CopySign(hn::Mul(quotient, splat(cap)), x));
}

HWY_INLINE Floats nan_if_overflown(Floats x) { return hn::MulAdd(x, hn::Zero(kF32), x); }

// Scales and caps the dot products of one vector of heads.
HWY_NOINLINE void cap_logits(AttentionTile& tile, int head, int stride, const TileParameters& parameters) {
  for (int at = head; at < tile.count * stride; at += stride) {
    const Floats product = hn::Mul(load(tile.logits + at), splat(parameters.scale));
    store(capped(nan_if_overflown(product), parameters.softcap), tile.logits + at);
  }
}

// Scales and biases the dot products of one vector of heads, and returns the largest of them and `maximum`. An overflow
// becomes NaN, since -inf would hide its key.
HWY_INLINE Floats finish_logits(AttentionTile& tile, int head, int stride, float scale, Floats maximum) {
  for (int at = head; at < tile.count * stride; at += stride) {
    const Floats bias = tile.biased ? load(tile.biases + at) : hn::Zero(kF32);
    const Floats sum = hn::MulAdd(load(tile.logits + at), splat(scale), bias);
    const Floats logit = hn::IfThenElse(hn::Eq(bias, splat(-kInfinity)), bias, nan_if_overflown(sum));
    store(logit, tile.logits + at);
    maximum = hn::IfThenElse(hn::Gt(logit, maximum), logit, maximum);
  }
  return maximum;
}

HWY_INLINE Floats weight_of(Floats logit, Floats origin) { return exp_of(hn::Sub(logit, origin)); }

// Turns one vector of heads' dot products into weights, and returns the factor by which earlier weights shrink.
HWY_INLINE Floats update_softmax(AttentionTile& tile, int head, int stride, const TileParameters& parameters,
                                 const PartialAttention& partial) {
  const bool has_cap = parameters.softcap > 0;
  if (has_cap) cap_logits(tile, head, stride, parameters);
  const Floats earlier = load(partial.maxima + head);
  const Floats maximum = finish_logits(tile, head, stride, has_cap ? 1.0F : parameters.scale, earlier);
  const Floats origin = hn::IfThenZeroElse(hn::Eq(maximum, splat(-kInfinity)), maximum);
  Floats sum = hn::Zero(kF32);
  for (int at = head; at < tile.count * stride; at += stride) {
    const Floats weight = weight_of(load(tile.logits + at), origin);
    store(weight, tile.logits + at);
    sum = hn::Add(sum, weight);
  }
  const Floats shrink = weight_of(earlier, origin);
  store(maximum, partial.maxima + head);
  store(hn::MulAdd(load(partial.sums + head), shrink, sum), partial.sums + head);
  return shrink;
}

// values[head] = values[head] * shrink[head] + the sum over keys of weight * value, in kVectors vectors of channels.
template <int kVectors>
HWY_NOINLINE void add_values(const AttentionTile& tile, const TileParameters& parameters, int channel, int heads,
                             const float* shrink, float* values) {
  constexpr int kHeads = 4;
  const int64_t stride = pad_heads(heads);
  const int64_t count = tile.count;
  const int64_t width = parameters.value_width;
  const float* columns[kVectors];
  for (int64_t vector = 0; vector < kVectors; ++vector) {
    columns[vector] = tile.keys + parameters.value_offset + channel + vector * kLanes;
  }
  for (int64_t head = 0; head < heads; head += kHeads) {
    ProductTile<kHeads, kVectors> sums;
    for (int64_t key = 0; key < count; ++key) {
      sums.template add<FloatProduct, 1>(tile.logits + key * stride + head, columns, key * kTileKeyWidth);
    }
    sums.blend_into(values + head * width + channel, width, shrink + head);
  }
}

void attend_tile(AttentionTile& tile, const QueryPanels& queries, const TileParameters& parameters,
                 const PartialAttention& partial) {
  dot_keys<FloatProduct, kTileKeyWidth>(tile.keys, tile.count, queries, tile.logits);
  float shrink[kMaxHeads] = {};
  for (int head = 0; head < queries.heads; head += kLanes) {
    store(update_softmax(tile, head, queries.padded_heads(), parameters, partial), shrink + head);
  }
  int channel = 0;
  for (; channel + kTileVectors * kLanes <= parameters.value_width; channel += kTileVectors * kLanes) {
    add_values<kTileVectors>(tile, parameters, channel, queries.heads, shrink, partial.values);
  }
  for (; channel < parameters.value_width; channel += 2 * kLanes) {
    add_values<2>(tile, parameters, channel, queries.heads, shrink, partial.values);
  }
}

void add_scaled_values(const float* values, int width, float factor, float* sum) {
  for (int channel = 0; channel < width; channel += kLanes) {
    store(hn::MulAdd(load(values + channel), splat(factor), load(sum + channel)), sum + channel);
  }
}

void apply_gates(const float* gates, int width, float* values) {
  for (int channel = 0; channel < width; channel += kLanes) {
    const Floats gate = load(gates + channel);
    const Floats decay = exp_of(hn::Neg(hn::Abs(gate)));
    const Floats numerator = hn::IfThenElse(hn::Lt(gate, hn::Zero(kF32)), decay, splat(1.0F));
    store(hn::Mul(load(values + channel), hn::Div(numerator, hn::Add(decay, splat(1.0F)))), values + channel);
  }
}

}  // namespace sparsemla::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsemla::cpu {

HWY_EXPORT(attend_tile);
HWY_EXPORT(add_scaled_values);
HWY_EXPORT(apply_gates);

void attend_tile(AttentionTile& tile, const QueryPanels& queries, const TileParameters& parameters,
                 const PartialAttention& partial) {
  HWY_DYNAMIC_DISPATCH(attend_tile)(tile, queries, parameters, partial);
}

void add_scaled_values(const float* values, int width, float factor, float* sum) {
  HWY_DYNAMIC_DISPATCH(add_scaled_values)(values, width, factor, sum);
}

void apply_gates(const float* gates, int width, float* values) {
  HWY_DYNAMIC_DISPATCH(apply_gates)(gates, width, values);
}

}  // namespace sparsemla::cpu
#endif
