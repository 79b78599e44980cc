// 512 e4m3 values, four f32 scales and 64 bf16 rotary channels.
#pragma once

#include "formats/layout.h"

namespace sparsemla::formats {

inline constexpr Layout kDeepseekV32Layout{
    .quantized = {DType::kFloat8E4M3, 512, 0},
    .plain = {DType::kBFloat16, 64, 528},
    .scales = {.type = ScaleType::kFloat32, .group_channels = 128, .offset = 512, .bytes = 16},
    .value_width = 512,
};

inline constexpr FormatSpec kDeepseekV32{
    .format = Format::kDeepseekV32,
    .name = "deepseek_v32",
    .variants = {{656, kDeepseekV32Layout}},
};

}  // namespace sparsemla::formats
