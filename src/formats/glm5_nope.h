// deepseek_v32 without the rotary channels, whose bytes some engines keep as padding.
#pragma once

#include "formats/deepseek_v32.h"
#include "formats/layout.h"

namespace sparsemla::formats {

inline constexpr Layout kGlm5NopeLayout{
    .quantized = kDeepseekV32Layout.quantized,
    .scales = kDeepseekV32Layout.scales,
    .value_width = kDeepseekV32Layout.value_width,
};

inline constexpr FormatSpec kGlm5Nope{
    .format = Format::kGlm5Nope,
    .name = "glm5_nope",
    .variants = {{528, kGlm5NopeLayout}, {656, kGlm5NopeLayout}},
};

}  // namespace sparsemla::formats
