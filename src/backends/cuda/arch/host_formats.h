// The formats that no GPU kernel takes. Every call checks this, so only a refusal builds a string.
#pragma once

#include <string>

#include "formats/deepseek_v41.h"
#include "formats/deepseek_v41_fp4.h"
#include "formats/index_fp4.h"
#include "sparsemla/status.h"

namespace sparsemla::gpu {

// The place of the scales is not compared, since a caller may keep them in a tensor of their own.
inline Status takes_format(const Layout& layout) {
  for (const FormatSpec* spec : {&formats::kDeepseekV41, &formats::kDeepseekV41Fp4, &formats::kIndexFp4}) {
    const Layout& own = spec->variants[0].layout;
    if (layout.quantized == own.quantized && layout.scales.type == own.scales.type &&
        layout.scales.group_channels == own.scales.group_channels) {
      return {StatusCode::kUnsupported,
              std::string("only the cpu and reference back ends take the format ") + spec->name};
    }
  }
  return {};
}

}  // namespace sparsemla::gpu
