// The indexer's keys: 128 e2m1 values; four e8m0 scales a row follow the page's rows.
#pragma once

#include "formats/layout.h"

namespace sparsemla::formats {

inline constexpr Layout kIndexFp4Layout{
    .quantized = {DType::kFloat4E2M1, 128, 0},
    .scales =
        {.type = ScaleType::kE8m0, .group_channels = 32, .place = ScalePlace::kAfterRows, .offset = 64, .bytes = 4},
};

inline constexpr FormatSpec kIndexFp4{
    .format = Format::kIndexFp4,
    .name = "index_fp4",
    .role = CacheRole::kIndexer,
    .separate_scales = true,
    .variants = {{68, kIndexFp4Layout}},
};

}  // namespace sparsemla::formats
