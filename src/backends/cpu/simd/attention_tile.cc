#include "backends/cpu/simd/attention_tile.h"

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/attention_tile.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsemla::cpu::HWY_NAMESPACE {

// Scales and biases the dot products of one vector of heads, and returns the largest of them and `maximum`. An overflow
// becomes NaN, since -inf would hide its key.
HWY_INLINE Floats finish_logits(AttentionTile& tile, int head, int stride, float scale, Floats maximum) {
  for (int at = head; at < tile.count * stride; at += stride) {
    const Floats bias = tile.biased ? load(tile.biases + at) : hn::Zero(kF32);
    const Floats sum = hn::MulAdd(load(tile.logits + at), splat(scale), bias);
    const Floats logit = hn::IfThenElse(hn::Eq(bias, splat(-kInfinity)), bias, hn::MulAdd(sum, hn::Zero(kF32), sum));
    store(logit, tile.logits + at);
    maximum = hn::IfThenElse(hn::Gt(logit, maximum), logit, maximum);
  }
  return maximum;
}

HWY_INLINE Floats weight_of(Floats logit, Floats origin) {
  return exp2_of(hn::Mul(hn::Sub(logit, origin), splat(std::numbers::log2e_v<float>)));
}

// Turns one vector of heads' dot products into weights, and returns the factor by which earlier weights shrink.
HWY_INLINE Floats update_softmax(AttentionTile& tile, int head, int stride, float scale,
                                 const PartialAttention& partial) {
  const Floats earlier = load(partial.maxima + head);
  const Floats maximum = finish_logits(tile, head, stride, scale, earlier);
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

// values[head] = values[head] * shrink[head] + the sum over keys of weight * key.
HWY_NOINLINE void add_values(const AttentionTile& tile, int heads, const float* shrink, float* values) {
  constexpr int kHeads = 4;
  const int64_t stride = pad_heads(heads);
  const int64_t count = tile.count;
  for (int channel = 0; channel < kTileValueWidth; channel += kTileVectors * kLanes) {
    const float* columns[kTileVectors];
    for (int64_t vector = 0; vector < kTileVectors; ++vector) columns[vector] = tile.keys + channel + vector * kLanes;
    for (int64_t head = 0; head < heads; head += kHeads) {
      ProductTile<kHeads, kTileVectors> sums;
      for (int64_t key = 0; key < count; ++key) {
        sums.add<FloatProduct, 1>(tile.logits + key * stride + head, columns, key * kTileKeyWidth);
      }
      sums.blend_into(values + head * kTileValueWidth + channel, kTileValueWidth, shrink + head);
    }
  }
}

void attend_tile(AttentionTile& tile, const QueryPanels& queries, float scale, const PartialAttention& partial) {
  dot_keys<FloatProduct, kTileKeyWidth>(tile.keys, tile.count, queries, tile.logits);
  float shrink[kMaxHeads] = {};
  for (int head = 0; head < queries.heads; head += kLanes) {
    store(update_softmax(tile, head, queries.padded_heads(), scale, partial), shrink + head);
  }
  add_values(tile, queries.heads, shrink, partial.values);
}

void add_scaled_values(const float* values, float factor, float* sum) {
  for (int channel = 0; channel < kTileValueWidth; channel += kLanes) {
    store(hn::MulAdd(load(values + channel), splat(factor), load(sum + channel)), sum + channel);
  }
}

}  // namespace sparsemla::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsemla::cpu {

HWY_EXPORT(attend_tile);
HWY_EXPORT(add_scaled_values);

void attend_tile(AttentionTile& tile, const QueryPanels& queries, float scale, const PartialAttention& partial) {
  HWY_DYNAMIC_DISPATCH(attend_tile)(tile, queries, scale, partial);
}

void add_scaled_values(const float* values, float factor, float* sum) {
  HWY_DYNAMIC_DISPATCH(add_scaled_values)(values, factor, sum);
}

}  // namespace sparsemla::cpu
#endif
