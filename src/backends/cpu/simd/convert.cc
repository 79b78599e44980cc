#include "backends/cpu/simd/convert.h"

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/convert.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsemla::cpu::HWY_NAMESPACE {

template <DType kType>
HWY_INLINE Floats load_as(const void* from, int index) {
  if constexpr (kType == DType::kFloat8E4M3) {
    return hn::Mul(load_small_e4m3(static_cast<const uint8_t*>(from) + index), splat(kE4m3Factor));
  } else if constexpr (kType == DType::kBFloat16) {
    const auto bits = hn::PromoteTo(kU32, hn::LoadU(kU16, static_cast<const uint16_t*>(from) + index));
    return hn::BitCast(kF32, hn::ShiftLeft<16>(bits));
  } else if constexpr (kType == DType::kFloat16) {
    return load_fp16(static_cast<const uint16_t*>(from) + index);
  } else {
    return load(static_cast<const float*>(from) + index);
  }
}

template <DType kType>
HWY_INLINE void widen_as(const void* from, int count, float scale, float* to) {
  int index = 0;
  for (; index + kLanes <= count; index += kLanes)
    store(hn::Mul(load_as<kType>(from, index), splat(scale)), to + index);
  for (; index < count; ++index) to[index] = load_float(from, kType, index) * scale;
}

HWY_INLINE void widen_scaled(const void* from, DType dtype, int count, float scale, float* to) {
  switch (dtype) {
    case DType::kFloat8E4M3: widen_as<DType::kFloat8E4M3>(from, count, scale, to); break;
    case DType::kBFloat16: widen_as<DType::kBFloat16>(from, count, scale, to); break;
    case DType::kFloat16: widen_as<DType::kFloat16>(from, count, scale, to); break;
    default: widen_as<DType::kFloat32>(from, count, scale, to);
  }
}

void widen(const void* from, DType dtype, int count, float* to) { widen_scaled(from, dtype, count, 1.0F, to); }

void decode_entry(const CacheView& cache, Entry entry, float* to) {
  const auto& [quantized, plain, scales, value_width] = cache.layout;
  const std::byte* row = cache.row(entry);
  const auto* run = reinterpret_cast<const uint8_t*>(row + quantized.offset);
  for (int group = 0, channel = 0; channel < quantized.channels; ++group, channel += scales.group_channels) {
    const float scale = cache.group_scale(entry, group);
    if (quantized.dtype == DType::kFloat4E2M1) {
      for (int first = channel; first < channel + scales.group_channels; first += kLanes) {
        store(hn::Mul(load_e2m1(run, first), splat(scale)), to + first);
      }
    } else {
      const uint8_t* from = run + int64_t{channel} * size_of(quantized.dtype);
      widen_scaled(from, quantized.dtype, scales.group_channels, scale, to + channel);
    }
  }
  widen(row + plain.offset, plain.dtype, plain.channels, to + quantized.channels);
}

HWY_INLINE void store_bf16(Floats values, uint16_t* to) {
  constexpr hn::RebindToSigned<FloatTag> kI32;
  const auto bits = hn::BitCast(kU32, values);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kU32, 1));
  const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), hn::Set(kU32, 0x7FFF)));
  const auto code = hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(values)), hn::Set(kU32, 0x7FFF), rounded);
  hn::StoreU(hn::DemoteTo(kU16, hn::BitCast(kI32, code)), kU16, to);
}

void narrow_values(const float* from, int count, DType dtype, uint16_t* to) {
  for (int channel = 0; channel < count; channel += kLanes) {
    if (dtype == DType::kBFloat16) {
      store_bf16(load(from + channel), to + channel);
    } else {
      store_fp16(load(from + channel), to + channel);
    }
  }
}

}  // namespace sparsemla::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsemla::cpu {

HWY_EXPORT(widen);
HWY_EXPORT(decode_entry);
HWY_EXPORT(narrow_values);

void widen(const void* from, DType dtype, int count, float* to) { HWY_DYNAMIC_DISPATCH(widen)(from, dtype, count, to); }

void decode_entry(const CacheView& cache, Entry entry, float* to) {
  HWY_DYNAMIC_DISPATCH(decode_entry)(cache, entry, to);
}

void narrow_values(const float* from, int count, DType dtype, uint16_t* to) {
  HWY_DYNAMIC_DISPATCH(narrow_values)(from, count, dtype, to);
}

}  // namespace sparsemla::cpu
#endif
