// e4m3 values times one scale for the whole cache.
#pragma once

#include "formats/layout.h"

namespace sparsemla::formats {

constexpr FormatVariant fp8_rows(HeadShape head) {
  const int32_t width = head.key_width;
  return {.row_bytes = width,
          .layout = {.quantized = {DType::kFloat8E4M3, width, 0},
                     .scales = {.type = ScaleType::kWholeCache, .group_channels = width},
                     .value_width = head.value_width}};
}

inline constexpr FormatSpec kFp8{
    .format = Format::kFp8,
    .name = "fp8",
    .variants = {fp8_rows(kMlaHead), fp8_rows(kMlaNopeHead)},
};

}  // namespace sparsemla::formats
