// The indexer's keys: e4m3 values; one f32 scale a row follows the page's rows.
#pragma once

#include "formats/layout.h"

namespace sparsemla::formats {

constexpr FormatVariant index_rows(int32_t width) {
  return {.row_bytes = width + 4,
          .layout = {.quantized = {DType::kFloat8E4M3, width, 0},
                     .scales = {.type = ScaleType::kFloat32,
                                .group_channels = width,
                                .place = ScalePlace::kAfterRows,
                                .offset = width,
                                .bytes = 4}}};
}

inline constexpr FormatSpec kIndexFp8{
    .format = Format::kIndexFp8,
    .name = "index_fp8",
    .role = CacheRole::kIndexer,
    .separate_scales = true,
    .variants = {index_rows(128), index_rows(64), index_rows(32)},
};

}  // namespace sparsemla::formats
