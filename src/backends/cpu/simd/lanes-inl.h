// Vector helpers. Highway includes this file once for each target, which flips the guard.
#if defined(SPARSEMLA_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSEMLA_LANES_INL_H
#undef SPARSEMLA_LANES_INL_H
#else
#define SPARSEMLA_LANES_INL_H
#endif

#include "backends/cpu/simd/targets.h"

#include <hwy/highway.h>

#include <array>
#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numbers>

#include "backends/cpu/simd/dispatch.h"
#include "core/numbers.h"

// Highway's two macros for dispatch, with our choice of target. A target that is not compiled has a null entry.
#undef HWY_EXPORT
#define HWY_EXPORT(name)                                                \
  constexpr decltype(&HWY_STATIC_DISPATCH(name)) name##_by_target[] = { \
      &HWY_STATIC_DISPATCH(name), HWY_CHOOSE_NEON(name), HWY_CHOOSE_AVX2(name), HWY_CHOOSE_AVX3(name)}
#undef HWY_DYNAMIC_DISPATCH
#define HWY_DYNAMIC_DISPATCH(name) name##_by_target[simd_target()]

// Highway's emulated fp16 conversions know neither infinity nor NaN.
#undef SPARSEMLA_NATIVE_FP16
#define SPARSEMLA_NATIVE_FP16 (HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)

HWY_BEFORE_NAMESPACE();
namespace sparsemla::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Floats = hn::Vec<FloatTag>;

constexpr FloatTag kF32;
constexpr hn::RebindToUnsigned<FloatTag> kU32;
constexpr hn::Rebind<uint16_t, FloatTag> kU16;
constexpr int kLanes = static_cast<int>(hn::MaxLanes(kF32));

HWY_INLINE Floats splat(float value) { return hn::Set(kF32, value); }
HWY_INLINE Floats load(const float* from) { return hn::LoadU(kF32, from); }
HWY_INLINE void store(Floats values, float* to) { hn::StoreU(values, kF32, to); }
HWY_INLINE float sum_of_lanes(Floats values) { return hn::GetLane(hn::SumOfLanes(kF32, values)); }

// Row m lists the lanes whose bits are set in m.
template <int kCount>
constexpr auto kLanesOfMask = [] {
  std::array<std::array<int32_t, kCount>, 1 << kCount> rows{};
  for (int mask = 0; mask < 1 << kCount; ++mask) {
    for (int lane = 0, size = 0; lane < kCount; ++lane) {
      if (((mask >> lane) & 1) != 0) rows[mask][size++] = lane;
    }
  }
  return rows;
}();

// Stores a whole vector that starts with the lanes in `keep`.
template <class Tag>
HWY_INLINE void store_kept(Tag tag, hn::Vec<Tag> values, hn::Mask<Tag> keep, hn::TFromD<Tag>* to) {
  constexpr auto kCount = static_cast<int>(hn::MaxLanes(Tag()));
  if constexpr (sizeof(*to) == 4 && kCount <= 8) {
    // Highway 1.0 copies its own table to the stack on every call.
    uint8_t bits[8];
    hn::StoreMaskBits(tag, keep, bits);
    hn::StoreU(hn::TableLookupLanes(values, hn::SetTableIndices(tag, kLanesOfMask<kCount>[bits[0]].data())), tag, to);
  } else {
    // Zen 4 compresses into a register many times faster than into memory.
    hn::StoreU(hn::Compress(values, keep), tag, to);
  }
}

// 2^x for x <= 0, to 2e-7. It is exactly 1 at 0, is 0 where it would be subnormal, and keeps NaN.
HWY_INLINE Floats exp2_of(Floats x) {
  // Adding this rounds x to an integer, and leaves that integer's biased exponent in the low bits.
  const Floats anchor = splat(0x1.8p23F + 127.0F);
  const Floats anchored = hn::Add(x, anchor);
  const Floats power = hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, anchored)));
  const Floats rest = hn::Mul(hn::Sub(x, hn::Sub(anchored, anchor)), splat(std::numbers::ln2_v<float>));
  Floats series = hn::MulAdd(splat(1.0F / 720), rest, splat(1.0F / 120));
  series = hn::MulAdd(series, rest, splat(1.0F / 24));
  series = hn::MulAdd(series, rest, splat(1.0F / 6));
  series = hn::MulAdd(series, rest, splat(1.0F / 2));
  series = hn::MulAdd(series, rest, splat(1.0F));
  series = hn::MulAdd(series, rest, splat(1.0F));
  return hn::IfThenZeroElse(hn::Lt(x, splat(FLT_MIN_EXP - 1)), hn::Mul(series, power));
}

// The e2m1 values of a run from channel `first` on, which is a multiple of kLanes. Reads whole words of eight codes.
HWY_INLINE Floats load_e2m1(const uint8_t* run, int first) {
  constexpr hn::RebindToSigned<FloatTag> kI32;
  const auto word_at = [&](int channel) {
    uint32_t word = 0;
    std::memcpy(&word, run + std::ptrdiff_t{channel / 8} * 4, sizeof(word));
    return word;
  };
  auto words = hn::Set(kU32, word_at(first));
  if constexpr (kLanes > 8) words = hn::IfThenElse(hn::FirstN(kU32, 8), words, hn::Set(kU32, word_at(first + 8)));
  // Each lane moves its own code to the top, where the sign is that of an f32.
  static constexpr uint32_t kShifts[] = {28, 24, 20, 16, 12, 8, 4, 0, 28, 24, 20, 16, 12, 8, 4, 0};
  const auto top = hn::Shl(words, hn::LoadU(kU32, kShifts + (kLanes >= 8 ? 0 : first % 8)));
  const Floats code = hn::ConvertTo(kF32, hn::BitCast(kI32, hn::And(hn::ShiftRight<28>(top), hn::Set(kU32, 7))));
  // The magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6 are the upper envelope of three lines.
  const Floats steep = hn::Max(hn::Sub(code, splat(2.0F)), hn::MulAdd(code, splat(2.0F), splat(-8.0F)));
  return hn::CopySignToAbs(hn::Max(hn::Mul(code, splat(0.5F)), steep), hn::BitCast(kF32, top));
}

// load_small_e4m3 gives values that are too small by this factor. Callers fold it into a scale.
constexpr float kE4m3Factor = 256.0F;

#if SPARSEMLA_NATIVE_FP16

constexpr hn::Rebind<hwy::float16_t, FloatTag> kF16;

HWY_INLINE Floats load_fp16(const uint16_t* from) {
  return hn::PromoteTo(kF32, hn::BitCast(kF16, hn::LoadU(kU16, from)));
}

HWY_INLINE void store_fp16(Floats values, uint16_t* to) {
  hn::StoreU(hn::BitCast(kU16, hn::DemoteTo(kF16, values)), kU16, to);
}

// An e4m3 code moved into the fields of an fp16 has the same value over 256, subnormals included.
HWY_INLINE Floats load_small_e4m3(const uint8_t* from) {
  constexpr hn::Rebind<int8_t, FloatTag> kI8;
  constexpr hn::Rebind<int16_t, FloatTag> kI16;
  const auto codes = hn::BitCast(kU16, hn::PromoteTo(kI16, hn::LoadU(kI8, reinterpret_cast<const int8_t*>(from))));
  const auto fields = hn::And(hn::ShiftLeft<7>(codes), hn::Set(kU16, 0xBF80));
  // Only the code of NaN carries into the exponent's spare bit, which makes it a NaN here too.
  const auto carry = hn::And(hn::Add(fields, hn::Set(kU16, 0x80)), hn::Set(kU16, 0x4000));
  return hn::PromoteTo(kF32, hn::BitCast(kF16, hn::Or(fields, carry)));
}

#else

HWY_INLINE Floats load_fp16(const uint16_t* from) {
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = fp16_to_float(from[lane]);
  return load(lanes);
}

HWY_INLINE void store_fp16(Floats values, uint16_t* to) {
  float lanes[kLanes];
  store(values, lanes);
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = float_to_fp16(lanes[lane]);
}

HWY_INLINE Floats load_small_e4m3(const uint8_t* from) {
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = e4m3_to_float(from[lane]) / kE4m3Factor;
  return load(lanes);
}

#endif

}  // namespace sparsemla::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
