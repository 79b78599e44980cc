// 448 e4m3 values and 64 bf16 ones; seven e8m0 scales a row follow the page's rows.
#pragma once

#include "formats/layout.h"

namespace sparsemla::formats {

inline constexpr Layout kDeepseekV4Layout{
    .quantized = {DType::kFloat8E4M3, 448, 0},
    .plain = {DType::kBFloat16, 64, 448},
    .scales =
        {.type = ScaleType::kE8m0, .group_channels = 64, .place = ScalePlace::kAfterRows, .offset = 576, .bytes = 8},
    .value_width = 512,
};

inline constexpr FormatSpec kDeepseekV4{
    .format = Format::kDeepseekV4,
    .name = "deepseek_v4",
    .variants = {{584, kDeepseekV4Layout}},
};

}  // namespace sparsemla::formats
