// Conversions between stored rows and f32.
#pragma once

#include <cstdint>

#include "formats/cache_view.h"

namespace sparsemla::cpu {

constexpr bool widens(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kBFloat16 || dtype == DType::kFloat16 ||
         dtype == DType::kFloat32;
}

// `count` values of a type that `widens` accepts, aligned only to their size.
void widen(const void* from, DType dtype, int count, float* to);

// e2m1 channels are decoded in whole vectors, so a scale must cover a multiple of this many.
inline constexpr int kE2m1Step = 16;

// The dequantised channels of a valid entry, for e2m1 and the types that `widens` accepts.
void decode_entry(const CacheView& cache, Entry entry, float* to);

// `count` values, a multiple of 16, rounded to nearest even in bf16 or fp16.
void narrow_values(const float* from, int count, DType dtype, uint16_t* to);

}  // namespace sparsemla::cpu
