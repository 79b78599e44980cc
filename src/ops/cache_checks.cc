#include "ops/cache_checks.h"

#include <cmath>

#include "formats/formats.h"
#include "formats/index_plain.h"
#include "ops/batch_checks.h"
#include "ops/key_head_checks.h"

namespace sparsemla::ops {
namespace {

// Such as "a bf16 cache".
Name kind_of(const PagedCache& cache) {
  const FormatSpec* spec = find_format(cache.format);
  if (spec == nullptr) return "the cache";
  const bool vowel_sound = std::string_view("aefio").find(spec->name[0]) != std::string_view::npos;
  return {vowel_sound ? "an " : "a ", spec->name, " cache"};
}

// Where no role is asked for, a bf16 or fp8 cache has the one that its width suits.
const FormatSpec* find_spec(const PagedCache& cache, std::optional<CacheRole> role) {
  const Tensor& data = cache.data;
  const bool narrow = (data.rank == 3 || data.rank == 4) && data.shape[data.rank - 1] <= formats::kWidestIndexKey;
  if (role ? role == CacheRole::kIndexer : narrow) {
    for (const FormatSpec* spec : {&formats::kBf16Keys, &formats::kFp8Keys}) {
      if (spec->format == cache.format) return spec;
    }
  }
  return find_format(cache.format);
}

DTypes data_types(const FormatSpec& spec) {
  const Layout& layout = spec.variants[0].layout;
  return layout.quantized.channels == 0 ? DTypes(layout.plain.dtype) : kOneByteTypes;
}

// The length of the last axis of the cache's data, if it holds `variant`.
int32_t row_elements(const PagedCache& cache, const FormatVariant& variant) {
  const int32_t bytes = variant.row_bytes - (cache.scales.given() ? variant.layout.scales.bytes : 0);
  return bytes / size_of(cache.data.dtype);
}

float largest_value(const Segment& quantized) {
  return with_codec(quantized.dtype, []<class Codec>(Codec) {
    if constexpr (QuantizingCodec<Codec>) return Codec::kMax;
    return kInfinity;
  });
}

Layout find_layout(Checker& check, const Name& name, const PagedCache& cache, const FormatSpec& spec, int32_t row) {
  for (const FormatVariant& variant : spec.variants) {
    if (variant.row_bytes > 0 && row_elements(cache, variant) == row) return variant.layout;
  }
  Alternatives sizes;
  for (const FormatVariant& variant : spec.variants) {
    if (variant.row_bytes > 0) sizes.add(row_elements(cache, variant));
  }
  check.require(false, name.member(".data"), " has rows of ", row, " elements, but ", kind_of(cache),
                &spec != find_format(cache.format) ? " of index keys" : "",
                cache.scales.given() ? " with separate scales" : "", " has rows of ", sizes.text());
  return {};
}

CheckedTensor check_data(Checker& check, const Name& name, const Tensor& data, DTypes dtypes, Axis& pages,
                         Axis& page_size, Axis& row) {
  if (data.rank != 4) return check.input(name, data, dtypes, {pages, page_size, row}, kCacheAlignment);
  Axis key_heads{"key heads", 1, 1};
  return check.input(name, data, dtypes, {pages, page_size, key_heads, row}, kCacheAlignment);
}

// Scales of one byte may have any strides, and so may the rows then, unless the format's pages are contiguous.
void place_separate_bytes(Checker& check, const Name& name, const PagedCache& cache, Axis& pages, Axis& page_size,
                          CacheView& view) {
  Axis groups = Axis::fixed("groups", view.layout.groups(), kind_of(cache));
  const CheckedTensor own =
      check.input(name.member(".scales"), cache.scales, kOneByteTypes, {pages, page_size, groups}, kCacheAlignment);
  view.layout.scales.place = ScalePlace::kAfterRows;
  view.scales = own.pointer<std::byte>();
  view.scale_page_stride = own.byte_stride(0);
  view.scale_row_stride = own.byte_stride(1);
}

void place_scales(Checker& check, const Name& name, const PagedCache& cache, Axis& pages, Axis& page_size,
                  CacheView& view) {
  const Scales& scales = view.layout.scales;
  const float scale = cache.scale.value_or(1.0F);
  if (scales.type == ScaleType::kWholeCache) {
    check.require(std::isfinite(scale) && scale > 0, name.member(".scale"), " is ", scale,
                  ", but must be positive and finite");
    view.whole_cache_scale = scale;
    return;
  }
  check.require(scale == 1.0F, name.member(".scale"), " is ", scale, ", but ", kind_of(cache),
                " takes no scale for the whole cache");
  if (scales.type == ScaleType::kNone) return;
  if (cache.scales.given() && scales.type != ScaleType::kFloat32) {
    return place_separate_bytes(check, name, cache, pages, page_size, view);
  }

  view.scale_page_stride = view.page_stride;
  if (scales.place == ScalePlace::kInRow) {
    view.scales = view.data + scales.offset;
    view.scale_row_stride = view.row_stride;
    return;
  }
  view.row_stride = scales.offset;
  view.scale_row_stride = scales.bytes;
  if (cache.scales.given()) {
    const CheckedTensor own = check.input(name.member(".scales"), cache.scales, DType::kFloat32, {pages, page_size});
    view.scales = own.pointer<std::byte>();
    view.scale_page_stride = own.byte_stride(0);
  } else {
    view.scales = view.data + page_size.size * view.row_stride;
  }
}

}  // namespace

const FormatSpec* find_format(Format format) {
  for (const FormatSpec& spec : formats::kAll) {
    if (spec.format == format) return &spec;
  }
  return nullptr;
}

CacheView check_cache(Checker& check, const Name& name, const PagedCache& cache, std::optional<CacheRole> role) {
  const FormatSpec* spec = find_spec(cache, role);
  check.require(spec != nullptr, name.member(".format"), " is ", static_cast<int>(cache.format),
                ", which names no format");
  if (spec == nullptr) return {};
  if (KeyHeadsView unused; cache.values.given()) return check_cache_with_heads(check, name, cache, unused, role);
  check_latent_members(check, name, cache);
  check.require(!role || spec->role == role, name, " is ", kind_of(cache), ", but must have a format for ",
                role == CacheRole::kIndexer ? "the indexer, such as index_fp8" : "attention, such as deepseek_v32");
  check.require(spec->separate_scales || !cache.scales.given(), name.member(".scales"), " is given, but ",
                kind_of(cache), " takes no separate scales");

  Axis pages{"pages"};
  Axis page_size{"page size", kMaxColumns, 1};
  Axis row{"row"};
  const CheckedTensor data =
      check_data(check, name.member(".data"), cache.data, data_types(*spec), pages, page_size, row);
  if (!check_slot_count(check, name, pages, page_size)) return {};

  CacheView view{.layout = find_layout(check, name, cache, *spec, row.size),
                 .data = data.pointer<std::byte>(),
                 .page_stride = data.byte_stride(0),
                 .row_stride = data.byte_stride(1),
                 .pages = pages.size,
                 .page_size = Divisor(page_size.size)};
  check.require(view.layout.scales.place != ScalePlace::kAfterRows || view.row_stride == row.size || pages.size == 0,
                name.member(".data"), " has rows ", view.row_stride, " bytes apart, but the pages of ", kind_of(cache),
                " must be contiguous");
  place_scales(check, name, cache, pages, page_size, view);
  return view;
}

bool check_slot_count(Checker& check, const Name& name, const Axis& pages, const Axis& page_size) {
  const int64_t slots = int64_t{pages.size} * page_size.size;
  return check.require(slots <= INT32_MAX, name, " has ", slots, " slots, but the limit is ", INT32_MAX);
}

void check_page_table(Checker& check, const Name& name, const PagedCache& cache, const BatchView& batch,
                      CacheView& view) {
  Axis requests = requests_of(batch);
  Axis columns{"columns"};
  check.require(cache.page_table.given(), name.member(".page_table"), " is required to find a request's entries");
  const CheckedTensor table =
      check.input(name.member(".page_table"), cache.page_table, DType::kInt32, {requests, columns});
  const int64_t capacity = int64_t{columns.size} * view.page_size.value();
  if (!check.require(capacity <= kMaxColumns, name.member(".page_table"), " spans a context of ", capacity,
                     " entries, but the limit is ", kMaxColumns)) {
    return;
  }
  view.page_table = table.pointer<const int32_t>();
  view.table_stride = table.stride(0);
  view.table_width = columns.size;
}

Axis width_of(const PagedCache& cache, const CacheView& view) {
  return Axis::fixed("width", view.layout.width(), kind_of(cache));
}

void check_scale_rule(Checker& check, ScaleRule rule) {
  check.require(rule == ScaleRule::kPow2 || rule == ScaleRule::kAmax, "scale_rule is ", static_cast<int>(rule),
                ", but must be pow2 or amax");
}

void check_write_options(Checker& check, const PagedCache& cache, const CacheView& view, ScaleRule rule,
                         bool hadamard) {
  if (!check.ok()) return;
  check.require(cache.scale.has_value() || view.layout.scales.type != ScaleType::kWholeCache,
                "cache.scale is required to write to ", kind_of(cache), ", whose values saturate at ",
                largest_value(view.layout.quantized), " times it");
  check.mark_written(cache.data);
  check.mark_written(cache.scales);
  check_scale_rule(check, rule);
  check.require(rule == ScaleRule::kPow2 || view.layout.scales.type != ScaleType::kE8m0, "scale_rule is amax, but ",
                kind_of(cache), " has e8m0 scales, which need pow2");
  check.require(!hadamard || find_format(cache.format)->role == CacheRole::kIndexer,
                "hadamard is for an index_fp8 or index_fp4 cache only, but cache is ", kind_of(cache));
}

}  // namespace sparsemla::ops
