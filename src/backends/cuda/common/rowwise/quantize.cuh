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
inline constexpr int kWidestGroup = 128;

// No chunk may straddle two groups or segments, and a group's lanes must be a power of two within one warp.
constexpr bool splits_into_chunks(const Layout& layout) {
  const bool grouped = layout.scales.type == ScaleType::kFloat32 || layout.scales.type == ScaleType::kE8m0;
  const int group = layout.scales.group_channels;
  return layout.quantized.channels % kWideChunk == 0 && layout.plain.channels % kWideChunk == 0 &&
         (!grouped ||
          (std::has_single_bit(static_cast<unsigned>(group)) && group >= kWideChunk && group <= kWidestGroup));
}

static_assert([] {
  for (const FormatSpec& spec : formats::kAll) {
    if (spec.role == CacheRole::kIndexer && spec.format != Format::kIndexFp8) return false;  // For store_index_key.
    for (const FormatVariant& variant : spec.variants) {
      if (!splits_into_chunks(variant.layout)) return false;
    }
  }
  return true;
}());

// The butterflies between a chunk's own values, at strides from kFirst to below kEnd.
template <int kFirst, int kEnd, int kChannels>
__device__ __forceinline__ void butterflies_within(Chunk<kChannels>& chunk) {
#pragma unroll
  for (int stride = kFirst; stride < kEnd; stride *= 2) {
    const Chunk<kChannels> before = chunk;
#pragma unroll
    for (int index = 0; index < kChannels; ++index) {
      const float own = before.values[index];
      chunk.values[index] = before.values[index ^ stride] + ((index & stride) != 0 ? -own : own);
    }
  }
}

// The same butterflies in the same order as hadamard_transform, so the same bits. A chunk may be kRuns runs of
// channels, one from each equal part of the row.
template <DType kType, int kRuns = 1, int kChannels>
__device__ __forceinline__ Chunk<kChannels> rotated(Chunk<kChannels> chunk, int32_t width) {
  butterflies_within<1, kChannels / kRuns>(chunk);
#pragma unroll 1
  for (int distance = 1; distance * kChannels < width; distance *= 2) {
    const float sign = (lane_index() & distance) != 0 ? -1.0F : 1.0F;
#pragma unroll
    for (float& value : chunk.values) value = fmaf(value, sign, __shfl_xor_sync(kAllLanes, value, distance));
  }
  butterflies_within<kChannels / kRuns, kChannels>(chunk);
  const float factor = hadamard_factor(width);
#pragma unroll
  for (float& value : chunk.values) value = __fmul_rn(value, factor);
  return rounded_to<kType>(chunk);
}

// It passes over NaN.
template <int kChannels>
__device__ __forceinline__ float largest_magnitude(const Chunk<kChannels>& chunk) {
  float largest = 0.0F;
#pragma unroll
  for (const float value : chunk.values) largest = fmaxf(largest, fabsf(value));
  return largest;
}

template <int kChannels>
__device__ __forceinline__ float scale_of_group(const Chunk<kChannels>& chunk, int32_t group_channels, ScaleRule rule) {
  float amax = largest_magnitude(chunk);
  if (amax == kInfinity) {
    amax = 0.0F;
#pragma unroll
    for (const float value : chunk.values) amax = fmaxf(amax, finite_magnitude(value));
  }
#pragma unroll
  for (int distance = 1; distance * kChannels < kWidestGroup; distance *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, amax, distance);
    if (distance * kChannels < group_channels) amax = fmaxf(amax, other);
  }
  return group_scale_for(amax, rule);
}

// Values that round to the same e4m3 as the IEEE quotients. Unlike the others, this function needs no other lane.
template <int kChannels>
__device__ __forceinline__ Chunk<kChannels> divided(Chunk<kChannels> chunk, float scale) {
  const uint32_t bits = __float_as_uint(scale);
  const uint32_t reciprocal_bits = (254U << 23) - bits;
  if ((bits & 0x7FFFFF) == 0 && reciprocal_bits != 0) {
#pragma unroll
    for (float& value : chunk.values) value *= __uint_as_float(reciprocal_bits);
  } else if (scale > 0x1p-60F && fmaxf(scale, largest_magnitude(chunk)) < 0x1p60F) {
    // Nothing can overflow, so one correction by the remainder rounds as a division does. The signs keep -0.
    const float reciprocal = __frcp_rn(scale);
#pragma unroll
    for (float& value : chunk.values) {
      const float estimate = __fmul_rn(value, reciprocal);
      value = __fmaf_rn(-reciprocal, __fmaf_rn(estimate, scale, -value), estimate);
    }
  } else {
#pragma unroll
    for (float& value : chunk.values) value = __fdiv_rn(value, scale);
  }
  return chunk;
}

// store_in_cache for the indexer, whose key is one group with an f32 scale. For kRuns, see `rotated`.
template <int kRuns = 1, int kChannels>
__device__ __forceinline__ void store_index_key(const CacheView& cache, Entry entry, int32_t channel,
                                                const Chunk<kChannels>& chunk, ScaleRule rule) {
  const int32_t width = cache.layout.quantized.channels;
  const float scale = scale_of_group(chunk, width, rule);
  if (!entry.valid()) return;
  if (channel == 0) *reinterpret_cast<float*>(cache.row_scales(entry)) = scale;
  const Chunk<kChannels> scaled = divided(chunk, scale);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    store_as<DType::kFloat8E4M3>(cache.row(entry), channel + run * (width / kRuns),
                                 scaled.template run<kChannels / kRuns>(run));
  }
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
    store_as<DType::kFloat8E4M3>(row + quantized.offset, channel, divided(chunk, scale));
  } else if (plain.dtype == DType::kBFloat16) {
    store_as<DType::kBFloat16>(row + plain.offset, channel - quantized.channels, chunk);
  } else {
    store_as<DType::kFloat16>(row + plain.offset, channel - quantized.channels, chunk);
  }
}

}  // namespace sparsemla::gpu::rowwise
