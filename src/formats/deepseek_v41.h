// 512 e4m3 values and 16 e8m0 scales.
#pragma once

#include "formats/layout.h"

namespace sparsemla::formats {

inline constexpr Layout kDeepseekV41Layout{
    .quantized = {DType::kFloat8E4M3, 512, 0},
    .scales = {.type = ScaleType::kE8m0, .group_channels = 32, .offset = 512, .bytes = 16},
    .value_width = 512,
};

inline constexpr FormatSpec kDeepseekV41{
    .format = Format::kDeepseekV41,
    .name = "deepseek_v41",
    .separate_scales = true,
    .variants = {{528, kDeepseekV41Layout}},
};

}  // namespace sparsemla::formats
