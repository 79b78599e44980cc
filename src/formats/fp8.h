// e4m3 values times one scale for the whole cache.
#pragma once

#include "formats/layout.h"

namespace sparsemla::formats {

constexpr FormatVariant fp8_rows(int32_t width) {
  return {.row_bytes = width,
          .layout = {.quantized = {DType::kFloat8E4M3, width, 0},
                     .scales = {.type = ScaleType::kWholeCache, .group_channels = width}}};
}

inline constexpr FormatSpec kFp8{.format = Format::kFp8, .name = "fp8", .variants = {fp8_rows(576), fp8_rows(512)}};

}  // namespace sparsemla::formats
