// 512 e2m1 values and 32 e4m3 scales.
#pragma once

#include "formats/layout.h"

namespace sparsemla::formats {

inline constexpr Layout kDeepseekV41Fp4Layout{
    .quantized = {DType::kFloat4E2M1, 512, 0},
    .scales = {.type = ScaleType::kE4m3, .group_channels = 16, .offset = 256, .bytes = 32},
    .value_width = 512,
};

inline constexpr FormatSpec kDeepseekV41Fp4{
    .format = Format::kDeepseekV41Fp4,
    .name = "deepseek_v41_fp4",
    .separate_scales = true,
    .variants = {{288, kDeepseekV41Fp4Layout}},
};

}  // namespace sparsemla::formats
