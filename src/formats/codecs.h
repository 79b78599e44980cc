// The element types of caches. A codec is all that the checks, the reference back end and Python know of one.
//
// A codec converts one element between f32 and a code of `kBits` bits, whose top bit is the sign. `encode` rounds to
// nearest even. The scale of a group of quantised elements is max(amax, kLeastAmax) / kMax.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/numbers.h"
#include "core/portable.h"

namespace sparsemla {

struct E4m3Codec {
  static constexpr DType kType = DType::kFloat8E4M3;
  static constexpr const char* kName = "float8_e4m3fn";
  static constexpr int kBits = 8;
  static constexpr float kMax = kE4m3Max;
  static constexpr float kLeastAmax = 1e-4F;
  static constexpr bool kHasNan = true;

  SPARSEMLA_PORTABLE static float decode(uint8_t code) { return e4m3_to_float(code); }
  SPARSEMLA_PORTABLE static uint8_t encode(float value) { return float_to_e4m3(value); }
};

struct E2m1Codec {
  static constexpr DType kType = DType::kFloat4E2M1;
  static constexpr const char* kName = "float4_e2m1fn";
  static constexpr int kBits = 4;
  static constexpr float kMax = 6.0F;
  static constexpr float kLeastAmax = kMax * 0x1p-126F;
  static constexpr bool kHasNan = false;

  SPARSEMLA_PORTABLE static float decode(uint8_t code) { return e2m1_to_float(code); }
  SPARSEMLA_PORTABLE static uint8_t encode(float value) { return float_to_e2m1(value); }
};

struct Bf16Codec {
  static constexpr DType kType = DType::kBFloat16;
  static constexpr const char* kName = "bfloat16";
  static constexpr int kBits = 16;

  SPARSEMLA_PORTABLE static float decode(uint16_t code) { return bf16_to_float(code); }
  SPARSEMLA_PORTABLE static uint16_t encode(float value) { return float_to_bf16(value); }
};

struct Fp16Codec {
  static constexpr DType kType = DType::kFloat16;
  static constexpr const char* kName = "float16";
  static constexpr int kBits = 16;

  SPARSEMLA_PORTABLE static float decode(uint16_t code) { return fp16_to_float(code); }
  SPARSEMLA_PORTABLE static uint16_t encode(float value) { return float_to_fp16(value); }
};

// Returns use(codec). formats.h asserts that each type of each format is listed here.
template <class Use>
constexpr auto with_codec(DType dtype, const Use& use) {
  switch (dtype) {
    case DType::kBFloat16: return use(Bf16Codec{});
    case DType::kFloat16: return use(Fp16Codec{});
    case DType::kFloat4E2M1: return use(E2m1Codec{});
    default: return use(E4m3Codec{});
  }
}

// The types that a format can store under scales.
template <class Codec>
concept QuantizingCodec = requires {
  Codec::kMax;
  Codec::kLeastAmax;
  Codec::kHasNan;
};

template <class Codec>
using CodeOf = std::conditional_t<(Codec::kBits > 8), uint16_t, uint8_t>;

// Code `index` of a run. Codes narrower than a byte fill it from the low bits up.
template <class Codec>
CodeOf<Codec> load_code(const std::byte* run, int32_t index) {
  const auto* words = reinterpret_cast<const CodeOf<Codec>*>(run);
  if constexpr (Codec::kBits >= 8) {
    return words[index];
  } else {
    const int32_t bit = index * Codec::kBits;
    return (words[bit / 8] >> bit % 8) & ((1 << Codec::kBits) - 1);
  }
}

template <class Codec>
void store_code(std::byte* run, int32_t index, CodeOf<Codec> code) {
  auto* words = reinterpret_cast<CodeOf<Codec>*>(run);
  if constexpr (Codec::kBits >= 8) {
    words[index] = code;
  } else {
    const int32_t bit = index * Codec::kBits;
    const int mask = ((1 << Codec::kBits) - 1) << bit % 8;
    words[bit / 8] = (words[bit / 8] & ~mask) | (code << bit % 8);
  }
}

}  // namespace sparsemla
