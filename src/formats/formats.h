// The list of cache formats.
#pragma once

#include "formats/deepseek_v32.h"
#include "formats/deepseek_v4.h"
#include "formats/fp8.h"
#include "formats/glm5_nope.h"
#include "formats/index_fp8.h"
#include "formats/plain.h"

namespace sparsemla::formats {

inline constexpr FormatSpec kAll[] = {kBf16, kFp16, kFp8, kDeepseekV32, kGlm5Nope, kDeepseekV4, kIndexFp8};

}  // namespace sparsemla::formats
