// Writing and reading cache entries, and the quantisation that index queries share with them.
#include <algorithm>
#include <cmath>

#include "backends/interruption.h"
#include "backends/reference/kernels.h"
#include "backends/reference/vectors.h"
#include "formats/formats.h"
#include "formats/hadamard.h"
#include "formats/index_plain.h"
#include "formats/scale_rule.h"

namespace sparsemla::reference {
namespace {

float amax_of(const float* values, int32_t count) {
  float amax = 0.0F;
  for (int32_t index = 0; index < count; ++index) amax = std::max(amax, finite_magnitude(values[index]));
  return amax;
}

// Where no code stands for NaN, the scale does, for its whole group.
template <QuantizingCodec Codec>
float scale_of_group(const Scales& scales, const float* values, ScaleRule rule) {
  const auto is_finite = [](float value) { return std::isfinite(value); };
  if (!Codec::kHasNan && !std::all_of(values, values + scales.group_channels, is_finite)) return kNaN;
  const float amax = amax_of(values, scales.group_channels);
  return scales.type == ScaleType::kE4m3 ? e4m3_scale_for<Codec>(amax) : group_scale_for<Codec>(amax, rule);
}

// Returns the scale that the group's values are to be divided by.
template <QuantizingCodec Codec>
float store_scale(const CacheView& cache, Entry entry, int32_t group, const float* values, ScaleRule rule) {
  const Scales& scales = cache.layout.scales;
  if (scales.type == ScaleType::kWholeCache) return cache.whole_cache_scale;
  const float scale = scale_of_group<Codec>(scales, values, rule);
  if (scales.type == ScaleType::kE8m0) {
    cache.row_scales(entry)[group] = std::byte{float_to_e8m0(scale)};
  } else {
    const DType dtype = scales.type == ScaleType::kE4m3 ? DType::kFloat8E4M3 : DType::kFloat32;
    store_float(cache.row_scales(entry), dtype, group, scale);
  }
  return scale;
}

template <QuantizingCodec Codec>
void store_quantized(const CacheView& cache, Entry entry, const float* values, ScaleRule rule) {
  std::byte* run = cache.row(entry) + cache.layout.quantized.offset;
  const int32_t group_channels = cache.layout.scales.group_channels;
  for (int32_t group = 0; group < cache.layout.groups(); ++group) {
    const int32_t first = group * group_channels;
    const float scale = store_scale<Codec>(cache, entry, group, values + first, rule);
    for (int32_t channel = first; channel < first + group_channels; ++channel) {
      store_code<Codec>(run, channel, quantize_value<Codec>(values[channel], scale));
    }
  }
}

template <class Codec>
void store_plain(const CacheView& cache, Entry entry, const float* values) {
  const Layout& layout = cache.layout;
  std::byte* run = cache.row(entry) + layout.plain.offset;
  for (int32_t channel = 0; channel < layout.plain.channels; ++channel) {
    const float value = values[layout.quantized.channels + channel];
    store_code<Codec>(run, channel, Codec::encode(layout.quantized.channels > 0 ? nan_if_infinite(value) : value));
  }
}

}  // namespace

void load_entry(const CacheView& cache, Entry entry, float* values) {
  const Layout& layout = cache.layout;
  load_segment(cache.row(entry), layout.quantized, values);
  for (int32_t group = 0; group < layout.groups(); ++group) {
    const float scale = cache.group_scale(entry, group);
    float* members = values + group * layout.scales.group_channels;
    for (int32_t member = 0; member < layout.scales.group_channels; ++member) members[member] *= scale;
  }
  load_segment(cache.row(entry), layout.plain, values + layout.quantized.channels);
}

void store_entry(const CacheView& cache, Entry entry, const float* values, ScaleRule rule) {
  with_codec(cache.layout.quantized.dtype, [&]<class Codec>(Codec) {
    if constexpr (QuantizingCodec<Codec>) store_quantized<Codec>(cache, entry, values, rule);
  });
  with_codec(cache.layout.plain.dtype, [&]<class Codec>(Codec) { store_plain<Codec>(cache, entry, values); });
}

namespace {

void append_heads(const AppendProblem& problem, int32_t row, const Token& token, Entry entry) {
  const KeyHeadsView& heads = problem.key_heads;
  const HeadShape shape = problem.cache.layout.head_shape();
  const int32_t table_row = problem.norm_rope.rotation.table_row(problem.batch, token, row);
  for (int32_t head = 0; head < heads.count; ++head) {
    float channels[formats::kWidestEntry];
    load_floats(problem.values.row(row, head), problem.values.dtype, shape.key_width, channels);
    apply_norm_rope(problem.norm_rope, table_row, channels);
    store_entry(heads.keys_of(problem.cache, head), entry, channels, problem.scale_rule);
    load_floats(problem.head_values.row(row, head), problem.head_values.dtype, shape.value_width, channels);
    store_entry(heads.values_of(problem.cache, head), entry, channels, problem.scale_rule);
  }
}

}  // namespace

void append_row(const AppendProblem& problem, int32_t row) {
  const Token token = problem.batch.token(row);
  const Entry entry = problem.destination(row, token);
  if (!entry.valid()) return;
  if (problem.key_heads.given()) return append_heads(problem, row, token, entry);
  const int32_t width = problem.cache.layout.width();
  float values[formats::kWidestEntry];
  const int32_t leading = problem.rope.data != nullptr ? problem.cache.layout.value_width : width;
  load_floats(problem.values.row(row), problem.values.dtype, leading, values);
  if (leading < width) load_floats(problem.rope.row(row), problem.rope.dtype, width - leading, values + leading);
  const NormRopeView& norm_rope = problem.norm_rope;
  apply_norm_rope(norm_rope, norm_rope.rotation.table_row(problem.batch, token, row), values);
  if (problem.hadamard) hadamard_transform(values, width, type_after(norm_rope, problem.values.dtype));
  store_entry(problem.cache, entry, values, problem.scale_rule);
}

Status append(const AppendProblem& problem, const Launch& /*launch*/) {
  for (int32_t row = 0; row < problem.rows; ++row) {
    InterruptScope::poll();
    append_row(problem, row);
  }
  return {};
}

void gather_row(const GatherProblem& problem, int32_t row, EntryDecoder decode) {
  const Entry entry = problem.cache.slot_entry(problem.slots[row]);
  const auto read = [&](const CacheView& cache, float* out) {
    if (entry.valid()) return decode(cache, entry, out);
    std::fill_n(out, cache.layout.width(), 0.0F);
  };
  const KeyHeadsView& heads = problem.key_heads;
  if (!heads.given()) return read(problem.cache, problem.out.row(row));
  for (int32_t head = 0; head < heads.count; ++head) {
    read(heads.keys_of(problem.cache, head), problem.out_keys.row(row, head));
    read(heads.values_of(problem.cache, head), problem.out_values.row(row, head));
  }
}

Status gather(const GatherProblem& problem, const Launch& /*launch*/) {
  for (int32_t row = 0; row < problem.rows; ++row) {
    InterruptScope::poll();
    gather_row(problem, row, load_entry);
  }
  return {};
}

void quantize_queries_row(const QuantizeQueriesProblem& problem, int32_t row) {
  const NormRopeView& norm_rope = problem.norm_rope;
  const int32_t table_row = norm_rope.rotation.table_row(problem.batch, problem.batch.token(row), row);
  for (int32_t head = 0; head < problem.heads; ++head) {
    float values[formats::kWidestIndexKey];
    load_floats(problem.q.row(row, head), problem.q.dtype, problem.width, values);
    apply_norm_rope(norm_rope, table_row, values);
    if (problem.hadamard) hadamard_transform(values, problem.width, type_after(norm_rope, problem.q.dtype));
    const float scale = group_scale_for(amax_of(values, problem.width), problem.scale_rule);
    uint8_t* out = problem.out_q.row(row, head);
    for (int32_t channel = 0; channel < problem.width; ++channel) out[channel] = quantize_value(values[channel], scale);
    const float weight = load_float(problem.weights.row(row), problem.weights.dtype, head);
    problem.out_weights.row(row)[head] = weight * scale * problem.weight_scale;
  }
}

Status quantize_queries(const QuantizeQueriesProblem& problem, const Launch& /*launch*/) {
  for (int32_t row = 0; row < problem.rows; ++row) {
    InterruptScope::poll();
    quantize_queries_row(problem, row);
  }
  return {};
}

}  // namespace sparsemla::reference
