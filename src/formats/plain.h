// bf16 and fp16: plain values.
#pragma once

#include "formats/layout.h"

namespace sparsemla::formats {

constexpr FormatVariant plain_rows(DType dtype, int32_t width) {
  return {.row_bytes = width * size_of(dtype), .layout = {.plain = {dtype, width, 0}}};
}

inline constexpr FormatSpec kBf16{
    .format = Format::kBf16,
    .name = "bf16",
    .variants = {plain_rows(DType::kBFloat16, 576), plain_rows(DType::kBFloat16, 512)},
};

inline constexpr FormatSpec kFp16{
    .format = Format::kFp16,
    .name = "fp16",
    .variants = {plain_rows(DType::kFloat16, 576), plain_rows(DType::kFloat16, 512)},
};

}  // namespace sparsemla::formats
