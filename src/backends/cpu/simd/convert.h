// Conversions between stored rows and f32.
#pragma once

#include <cstdint>

#include "formats/cache_view.h"

namespace sparsemla::cpu {

// `count` values of any floating type, aligned only to their size.
void widen(const void* from, DType dtype, int count, float* to);

// The dequantised channels of a valid entry.
void decode_entry(const CacheView& cache, Entry entry, float* to);

// kValueChannels values, rounded to nearest even in bf16 or fp16.
void narrow_values(const float* from, DType dtype, uint16_t* to);

}  // namespace sparsemla::cpu
