// The list of cache formats.
#pragma once

#include "core/limits.h"
#include "formats/deepseek_v32.h"
#include "formats/deepseek_v4.h"
#include "formats/deepseek_v41.h"
#include "formats/deepseek_v41_fp4.h"
#include "formats/fp8.h"
#include "formats/glm5_nope.h"
#include "formats/index_fp4.h"
#include "formats/index_fp8.h"
#include "formats/plain.h"

namespace sparsemla::formats {

inline constexpr FormatSpec kAll[] = {kBf16,       kFp16,     kFp8,         kDeepseekV32,    kGlm5Nope,
                                      kDeepseekV4, kIndexFp8, kDeepseekV41, kDeepseekV41Fp4, kIndexFp4};

// Calls use(spec, variant) for each row size of each format.
template <class Use>
constexpr void for_each_variant(const Use& use) {
  for (const FormatSpec& spec : kAll) {
    for (const FormatVariant& variant : spec.variants) {
      if (variant.row_bytes > 0) use(spec, variant);
    }
  }
}

// The channels of the widest entry, for code that holds an entry of any format on the stack.
inline constexpr int32_t kWidestEntry = [] {
  int32_t widest = 0;
  for_each_variant([&](const FormatSpec& /*spec*/, const FormatVariant& variant) {
    widest = max_of(widest, variant.layout.width());
  });
  return widest;
}();

constexpr bool has_codecs(const Layout& layout) {
  const auto quantizes = [&]<class Codec>(Codec) {
    return Codec::kType == layout.quantized.dtype && QuantizingCodec<Codec>;
  };
  const auto stores = [&]<class Codec>(Codec) { return Codec::kType == layout.plain.dtype; };
  return with_codec(layout.quantized.dtype, quantizes) && with_codec(layout.plain.dtype, stores);
}

constexpr bool suits(const Layout& layout, CacheRole role) {
  if (role == CacheRole::kIndexer) return layout.width() <= kMaxIndexWidth;
  return layout.value_width > 0 && layout.value_width <= layout.width();
}

static_assert(
    [] {
      bool valid = true;
      for_each_variant([&](const FormatSpec& spec, const FormatVariant& variant) {
        valid = valid && has_codecs(variant.layout) && suits(variant.layout, spec.role);
      });
      return valid;
    }(),
    "a format needs a codec for each of its types, and widths that suit its role");

}  // namespace sparsemla::formats
