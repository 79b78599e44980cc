#include "ops/key_head_checks.h"

#include <algorithm>
#include <cmath>

#include "formats/fp8.h"
#include "formats/plain.h"
#include "ops/cache_checks.h"

namespace sparsemla::ops {
namespace {

DType plain_type(Format format) { return format == Format::kBf16 ? DType::kBFloat16 : DType::kFloat16; }

Layout layout_of(Format format, HeadShape head) {
  return (format == Format::kFp8 ? formats::fp8_rows(head) : formats::plain_rows(plain_type(format), head)).layout;
}

void check_head_shape(Checker& check, const Name& name, HeadShape head) {
  if (!check.ok() || std::ranges::find(kKeyHeadShapes, head) != std::end(kKeyHeadShapes)) return;
  Alternatives shapes;
  for (const HeadShape known : kKeyHeadShapes) shapes.add(concatenate(known.key_width, "/", known.value_width));
  check.require(false, name, " has keys of width ", head.key_width, " and values of width ", head.value_width,
                ", but the two must be ", shapes.text());
}

HeadScale check_head_scale(Checker& check, const Name& name, Format format, std::optional<float> shared,
                           const Tensor& per_head, Axis& key_heads) {
  const float scale = shared.value_or(1.0F);
  check.require(format == Format::kFp8 || (scale == 1.0F && !per_head.given()), name,
                " is given, but only an fp8 cache takes one");
  check.require(std::isfinite(scale) && scale > 0, name, " is ", scale, ", but must be positive and finite");
  if (!per_head.given()) return {.shared = scale};
  check.require(!shared.has_value(), name, " is given both as a number and for each key head");
  return {.per_head = check.input(name, per_head, DType::kFloat32, {key_heads}).pointer<const float>()};
}

}  // namespace

CacheView check_cache_with_heads(Checker& check, const Name& name, const PagedCache& cache, KeyHeadsView& heads,
                                 std::optional<CacheRole> role) {
  if (!cache.values.given()) return check_cache(check, name, cache, role);
  const Format format = cache.format;
  check.require(role != CacheRole::kIndexer, name.member(".values"), " is given, but index keys have no values");
  check.require(format == Format::kBf16 || format == Format::kFp16 || format == Format::kFp8, name.member(".format"),
                " is ", format_name(format), ", but a cache with values must be bf16, fp16 or fp8");
  check.require(!cache.scales.given(), name.member(".scales"), " is given, but a cache with values takes none");

  Axis pages{"pages"};
  Axis page_size{"page size", kMaxColumns, 1};
  Axis key_heads{"key heads", kMaxKeyHeads, 1};
  Axis width{"width"};
  Axis value_width{"width"};
  const DTypes dtypes = format == Format::kFp8 ? kOneByteTypes : DTypes(plain_type(format));
  const CheckedTensor keys =
      check.input(name.member(".data"), cache.data, dtypes, {pages, page_size, key_heads, width}, kCacheAlignment);
  const CheckedTensor values = check.input(name.member(".values"), cache.values, dtypes,
                                           {pages, page_size, key_heads, value_width}, kCacheAlignment);
  const HeadShape head{width.size, value_width.size};
  check_head_shape(check, name, head);
  if (!check_slot_count(check, name, pages, page_size)) return {};

  heads = {
      .count = key_heads.size,
      .key_stride = keys.byte_stride(2),
      .values = values.any_rows(),
      .key_scale = check_head_scale(check, name.member(".scale"), format, cache.scale, cache.head_scales, key_heads),
      .value_scale = check_head_scale(check, name.member(".value_scale"), format, cache.value_scale,
                                      cache.value_head_scales, key_heads)};
  return {.layout = layout_of(format, head),
          .data = keys.pointer<std::byte>(),
          .page_stride = keys.byte_stride(0),
          .row_stride = keys.byte_stride(1),
          .pages = pages.size,
          .page_size = Divisor(page_size.size)};
}

void check_latent_members(Checker& check, const Name& name, const PagedCache& cache) {
  check.require(!cache.value_scale.has_value() && !cache.value_head_scales.given(), name.member(".value_scale"),
                " is given, but the cache has no values");
  check.require(!cache.head_scales.given(), name.member(".scale"),
                " is a tensor, but must be a number for a cache without values");
}

Axis key_heads_of(const Name& cache, const KeyHeadsView& heads) {
  return Axis::fixed("key heads", std::max(heads.count, 1), cache);
}

Axis value_width_of(const CacheView& view) { return Axis::fixed("width", view.layout.value_width, "cache.values"); }

void check_write_with_heads(Checker& check, const PagedCache& cache, ScaleRule rule, bool hadamard) {
  const auto require_scale = [&](const char* name, bool given) {
    check.require(given || cache.format != Format::kFp8, name,
                  " is required to write to an fp8 cache, whose values saturate at ", kE4m3Max, " times it");
  };
  require_scale("cache.scale", cache.scale.has_value() || cache.head_scales.given());
  require_scale("cache.value_scale", cache.value_scale.has_value() || cache.value_head_scales.given());
  check.mark_written(cache.data);
  check.mark_written(cache.values);
  check_scale_rule(check, rule);
  check.require(!hadamard, "hadamard is for the indexer's cache only, but cache has values");
}

}  // namespace sparsemla::ops
