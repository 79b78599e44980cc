// Encodes and stores a row that is spread over neighbouring lanes in runs of f32, in any layout and at any alignment.
// All 32 lanes must call `store_latent`, `transformed` and `store_key`, whether or not they have a destination.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/cache/norm_rope.cuh"
#include "backends/cuda/cache/row_writers.cuh"

namespace sparsemla::gpu::cache {

using FloatRun = StoredRun<DType::kFloat32>;

// A warp holds a latent row. Each lane has two runs of the value, and then one of the rotary part.
inline constexpr int kLatentSpan = kWarpSize * kRunChannels;
inline constexpr int kValueRuns = kMlaHead.value_width / kLatentSpan;
inline constexpr int kLatentRuns = kValueRuns + 1;
static_assert(kLatentSpan % kLatentRotationSpan == 0 && kLatentSpan % kMaxGroupChannels == 0);

// A cache is only sure to be aligned to 4 bytes. The words are volatile so that the two paths cannot be merged into the
// narrow one.
template <DType kType>
__device__ __forceinline__ void store_run(const StoredRun<kType>& run, std::byte* row, int32_t channel, bool aligned) {
  if (aligned) return run.template store<true>(row, channel);
  auto* words = reinterpret_cast<volatile uint32_t*>(row + channel * run.kElementBytes);
#pragma unroll
  for (int word = 0; word < run.kWords; ++word) words[word] = run.words[word];
}

// For a run past the quantised channels of a layout with a scale for each group.
template <bool kNanIfInfinite>
__device__ __forceinline__ void store_plain_run(const Layout& layout, Destination to, int32_t channel,
                                                const FloatRun& values, bool aligned) {
  store_run(ConvertTo<DType::kBFloat16, kNanIfInfinite>()(values), in_global(to.row) + layout.plain.offset,
            channel - layout.quantized.channels, aligned);
}

// For layouts that treat all channels alike.
template <int kRuns, class Convert>
__device__ __forceinline__ void store_alike(const CacheView& cache, const LaneRuns<kRuns>& own,
                                            const Run (&runs)[kRuns], Destination to, const Convert& convert) {
  if (to.row == nullptr) return;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (run >= kValueRuns && own.channels[run] >= cache.layout.width()) continue;
    store_run(convert(FloatRun::pack(runs[run])), in_global(to.row), own.channels[run], cache.rows_aligned());
  }
}

struct LatentPart {
  Run runs[kLatentRuns];
};

// Quantises any values. It is out of line and takes a whole row, so that no register must outlive a call.
__device__ __noinline__ inline void store_slowly(const CacheView& cache, ScaleRule rule, Destination to,
                                                 LatentPart part, int32_t first_channel) {
  const Layout& layout = cache.layout;
#pragma unroll 1
  for (int run = 0; run < kLatentRuns; ++run) {
    const FloatRun values = FloatRun::pack(part.runs[run]);
    const int32_t channel = first_channel + run * kLatentSpan;
    const bool has_groups = layout.scales.type != ScaleType::kWholeCache;
    const auto [bytes, scale] = has_groups ? quantized_slowly(values, layout.scales.group_channels, rule)
                                           : Quantized<kRunChannels>{divided_slowly(values, cache.whole_cache_scale)};
    if (to.row != nullptr && channel < layout.quantized.channels) {
      store_run(bytes, in_global(to.row), channel, /*aligned=*/false);
      if (has_groups && (channel & (layout.scales.group_channels - 1)) == 0)
        store_group_scale(layout.scales, to, channel, scale);
    } else if (to.row != nullptr && channel < layout.width()) {
      store_plain_run</*kNanIfInfinite=*/true>(layout, to, channel, values, /*aligned=*/false);
    }
    __syncwarp();
  }
}

// Each of a group's first lanes stores the scale of one run.
template <ScaleRule kRule>
__device__ __forceinline__ void store_groups(const CacheView& cache, const LaneRuns<kLatentRuns>& own,
                                             const Run (&runs)[kLatentRuns], Destination to,
                                             const float (&exact_scales)[kValueRuns]) {
  const Layout& layout = cache.layout;
  const int32_t scaled_run = own.channels[0] / kRunChannels & (kValueRuns - 1);
  float own_scale = 0.0F;
#pragma unroll
  for (int run = 0; run < kLatentRuns; ++run) {
    const FloatRun values = FloatRun::pack(runs[run]);
    const int32_t channel = own.channels[run];
    if (run < kValueRuns) {
      const auto [bytes, scale] = quantized_quickly(values, exact_scales[min_of(run, kValueRuns - 1)], kRule);
      if (run == scaled_run) own_scale = scale;
      if (channel < layout.quantized.channels) store_run(bytes, in_global(to.row), channel, cache.rows_aligned());
    }
    if (run >= kValueRuns - 1 && channel >= layout.quantized.channels && channel < layout.width()) {
      store_plain_run</*kNanIfInfinite=*/false>(layout, to, channel, values, cache.rows_aligned());
    }
  }
  const int32_t channel = own.channels[0] + scaled_run * (kLatentSpan - kRunChannels);
  if ((channel & (layout.scales.group_channels - 1)) == 0 && channel < layout.quantized.channels) {
    store_group_scale(layout.scales, to, channel, own_scale);
  }
}

__device__ __forceinline__ void store_quantized(const WriteRules& rules, const LaneRuns<kLatentRuns>& own,
                                                const Run (&runs)[kLatentRuns], Destination to) {
  const CacheView& cache = rules.cache;
  float largest[kLatentRuns];
  float overall = 0.0F;
#pragma unroll
  for (int run = 0; run < kLatentRuns; ++run) {
    largest[run] = max_abs(FloatRun::pack(runs[run]));
    overall = fmaxf(overall, largest[run]);
  }
  if (__builtin_expect(__any_sync(kAllLanes, needs_slow_division(overall, cache.whole_cache_scale)), 0)) {
    LatentPart part;
#pragma unroll
    for (int run = 0; run < kLatentRuns; ++run) part.runs[run] = runs[run];
    return store_slowly(cache, rules.scale_rule, to, part, own.channels[0]);
  }
  if (cache.layout.scales.type == ScaleType::kWholeCache) {
    const Divider divider = Divider::by(cache.whole_cache_scale);
    return store_alike(cache, own, runs, to, [&](const FloatRun& values) { return divided(values, divider); });
  }
  float scales[kValueRuns];
#pragma unroll
  for (int run = 0; run < kValueRuns; ++run) {
    scales[run] = exact_group_scale<kRunChannels>(largest[run], cache.layout.scales.group_channels);
  }
  if (to.row == nullptr) return;
  if (rules.scale_rule == ScaleRule::kAmax) return store_groups<ScaleRule::kAmax>(cache, own, runs, to, scales);
  store_groups<ScaleRule::kPow2>(cache, own, runs, to, scales);
}

__device__ __forceinline__ void store_latent(const WriteRules& rules, const LaneRuns<kLatentRuns>& own,
                                             const Run (&runs)[kLatentRuns], Destination to) {
  const Layout& layout = rules.cache.layout;
  if (layout.quantized.channels > 0) return store_quantized(rules, own, runs, to);
  if (layout.plain.dtype == DType::kBFloat16)
    return store_alike(rules.cache, own, runs, to, ConvertTo<DType::kBFloat16>());
  store_alike(rules.cache, own, runs, to, ConvertTo<DType::kFloat16>());
}

// A key's run after the Hadamard transform, in the precision of kType. That type must hold the run's values.
template <DType kType>
__device__ __forceinline__ Run transformed(const WriteRules& rules, const Run& run) {
  float headroom = 1.0F;
  Run result =
      rotated(StoredRun<kType>::pack(run), rules.cache.layout.width(), rules.hadamard_factor, headroom).unpack();
#pragma unroll
  for (float& value : result.values) value *= headroom;
  return result;
}

// An index key has one run in each of its lanes.
__device__ __forceinline__ void store_key(const WriteRules& rules, const LaneRuns<1>& own, const Run& run,
                                          Destination to) {
  const CacheView& cache = rules.cache;
  if (cache.layout.scales.type == ScaleType::kNone) {
    return store_alike(cache, own, {run}, to, ConvertTo<DType::kBFloat16>());
  }
  if (cache.layout.scales.type == ScaleType::kWholeCache) {
    const auto convert = [&](const FloatRun& values) { return quantized_by(values, cache.whole_cache_scale); };
    return store_alike(cache, own, {run}, to, convert);
  }
  const auto [bytes, scale] = quantized(FloatRun::pack(run), cache.layout.width(), rules.scale_rule);
  if (to.row == nullptr) return;
  store_run(bytes, in_global(to.row), own.channels[0], cache.rows_aligned());
  if (own.channels[0] == 0) *reinterpret_cast<float*>(in_global(to.scales)) = scale;
}

}  // namespace sparsemla::gpu::cache
