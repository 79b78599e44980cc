// bf16 and fp16: plain values.
#pragma once

#include "formats/layout.h"

namespace sparsemla::formats {

constexpr FormatVariant plain_rows(DType dtype, HeadShape head) {
  const Segment plain{dtype, head.key_width, 0};
  return {.row_bytes = plain.bytes(), .layout = {.plain = plain, .value_width = head.value_width}};
}

inline constexpr FormatSpec kBf16{
    .format = Format::kBf16,
    .name = "bf16",
    .variants = {plain_rows(DType::kBFloat16, kMlaHead), plain_rows(DType::kBFloat16, kMlaNopeHead)},
};

inline constexpr FormatSpec kFp16{
    .format = Format::kFp16,
    .name = "fp16",
    .variants = {plain_rows(DType::kFloat16, kMlaHead), plain_rows(DType::kFloat16, kMlaNopeHead)},
};

}  // namespace sparsemla::formats
