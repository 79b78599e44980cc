// bf16 and fp8 caches whose rows are the indexer's keys. They are narrower than attention's rows of those formats.
#pragma once

#include "formats/fp8.h"
#include "formats/plain.h"

namespace sparsemla::formats {

// Of any format.
inline constexpr int32_t kWidestIndexKey = 256;

inline constexpr FormatSpec kBf16Keys{
    .format = Format::kBf16,
    .name = "bf16",
    .role = CacheRole::kIndexer,
    .variants = {plain_rows(DType::kBFloat16, {64}), plain_rows(DType::kBFloat16, {128}),
                 plain_rows(DType::kBFloat16, {kWidestIndexKey})},
};

inline constexpr FormatSpec kFp8Keys{
    .format = Format::kFp8,
    .name = "fp8",
    .role = CacheRole::kIndexer,
    .variants = {fp8_rows({64}), fp8_rows({128}), fp8_rows({kWidestIndexKey})},
};

// Of the queries that are scored against index keys of this layout.
constexpr DType query_type(const Layout& layout) {
  return layout.quantized.channels > 0 ? DType::kFloat8E4M3 : layout.plain.dtype;
}

}  // namespace sparsemla::formats
