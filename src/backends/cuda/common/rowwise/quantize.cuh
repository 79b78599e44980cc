// Rotation and quantisation of rows that are spread over neighbouring lanes, a chunk each.
// All 32 lanes must call these functions, whether or not they have a row.
#pragma once

#include <bit>
#include <cstdint>

#include "backends/cuda/common/rowwise/chunks.cuh"
#include "backends/cuda/common/warp.cuh"
#include "formats/cache_view.h"
#include "formats/formats.h"
#include "formats/hadamard.h"
#include "formats/scale_rule.h"

namespace sparsemla::gpu::rowwise {

// With this many channels a thread stores 16 bytes of e4m3.
inline constexpr int kWideChunk = 16;

// No chunk may straddle two groups or segments, and a group's lanes must be a power of two within one warp.
constexpr bool splits_into_chunks(const Layout& layout) {
  const bool grouped = layout.scales.type == ScaleType::kFloat32 || layout.scales.type == ScaleType::kE8m0;
  const int group = layout.scales.group_channels;
  return layout.quantized.channels % kWideChunk == 0 && layout.plain.channels % kWideChunk == 0 &&
         (!grouped || (std::has_single_bit(static_cast<unsigned>(group)) && group >= kWideChunk && group <= 128));
}

static_assert([] {
  for (const FormatSpec& spec : formats::kAll) {
    for (const FormatVariant& variant : spec.variants) {
      if (!splits_into_chunks(variant.layout)) return false;
    }
  }
  return true;
}());

// The same butterflies in the same order as hadamard_transform, so the same bits.
template <DType kType, int kChannels>
__device__ __forceinline__ Chunk<kChannels> rotated(Chunk<kChannels> chunk, int32_t width) {
#pragma unroll
  for (int stride = 1; stride < kChannels; stride *= 2) {
    const Chunk<kChannels> before = chunk;
#pragma unroll
    for (int index = 0; index < kChannels; ++index) {
      const float own = before.values[index];
      chunk.values[index] = before.values[index ^ stride] + ((index & stride) != 0 ? -own : own);
    }
  }
#pragma unroll 1
  for (int distance = 1; distance * kChannels < width; distance *= 2) {
    const float sign = (lane_index() & distance) != 0 ? -1.0F : 1.0F;
#pragma unroll
    for (float& value : chunk.values) value = fmaf(value, sign, __shfl_xor_sync(kAllLanes, value, distance));
  }
  const float factor = hadamard_factor(width);
#pragma unroll
  for (float& value : chunk.values) value = __fmul_rn(value, factor);
  return rounded_to<kType>(chunk);
}

template <int kChannels>
__device__ __forceinline__ float scale_of_group(const Chunk<kChannels>& chunk, int32_t group_channels, ScaleRule rule) {
  float amax = 0.0F;
#pragma unroll
  for (const float value : chunk.values) amax = fmaxf(amax, fabsf(value));  // It passes over NaN.
  if (amax == kInfinity) {
    amax = 0.0F;
#pragma unroll
    for (const float value : chunk.values) amax = fmaxf(amax, finite_magnitude(value));
  }
#pragma unroll 1
  for (int distance = 1; distance * kChannels < group_channels; distance *= 2) {
    amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, distance));
  }
  return group_scale_for(amax, rule);
}

// Unlike the others, this one needs no other lane.
template <int kChannels>
__device__ __forceinline__ void store_e4m3(void* row, int32_t channel, Chunk<kChannels> chunk, float scale) {
  // Multiplying by a power of two's reciprocal gives the bits of the division, at an eighth of the instructions.
  const uint32_t bits = __float_as_uint(scale);
  const uint32_t reciprocal_bits = (254U << 23) - bits;
  if ((bits & 0x7FFFFF) == 0 && reciprocal_bits != 0) {
#pragma unroll
    for (float& value : chunk.values) value *= __uint_as_float(reciprocal_bits);
  } else {
#pragma unroll
    for (float& value : chunk.values) value = __fdiv_rn(value, scale);
  }
  store_as<DType::kFloat8E4M3>(row, channel, chunk);
}

// Returns the scale of the group that the chunk at `channel` is in. The group's first lane stores it.
template <int kChannels>
__device__ __forceinline__ float store_scale(const CacheView& cache, Entry entry, int32_t channel,
                                             const Chunk<kChannels>& chunk, ScaleRule rule) {
  const Scales& scales = cache.layout.scales;
  if (scales.type == ScaleType::kWholeCache) return cache.whole_cache_scale;
  const float scale = scale_of_group(chunk, scales.group_channels, rule);
  if (entry.valid() && channel < cache.layout.quantized.channels && (channel & (scales.group_channels - 1)) == 0) {
    const int32_t group = channel >> (__ffs(scales.group_channels) - 1);
    if (scales.type == ScaleType::kE8m0) {
      cache.row_scales(entry)[group] = std::byte{float_to_e8m0(scale)};
    } else {
      reinterpret_cast<float*>(cache.row_scales(entry))[group] = scale;
    }
  }
  return scale;
}

// Writes the chunk at `channel` of an entry, unless the entry is invalid or has no such channel.
template <int kChannels>
__device__ __forceinline__ void store_in_cache(const CacheView& cache, Entry entry, int32_t channel,
                                               const Chunk<kChannels>& chunk, ScaleRule rule) {
  const auto& [quantized, plain, scales] = cache.layout;
  const bool any_quantized = __any_sync(kAllLanes, channel < quantized.channels);
  const float scale = any_quantized ? store_scale(cache, entry, channel, chunk, rule) : 1.0F;
  if (!entry.valid() || channel >= cache.layout.width()) return;
  std::byte* row = cache.row(entry);
  if (channel < quantized.channels) {
    store_e4m3(row + quantized.offset, channel, chunk, scale);
  } else if (plain.dtype == DType::kBFloat16) {
    store_as<DType::kBFloat16>(row + plain.offset, channel - quantized.channels, chunk);
  } else {
    store_as<DType::kFloat16>(row + plain.offset, channel - quantized.channels, chunk);
  }
}

}  // namespace sparsemla::gpu::rowwise
