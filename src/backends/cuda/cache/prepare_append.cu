// append with a norm or a rotation.
#include "backends/cuda/cache/kernels.h"
#include "backends/cuda/cache/prepare.cuh"
#include "backends/cuda/cache/row_writers.cuh"

namespace sparsemla::gpu::cache {
namespace {

using Params = PrepareParams<AppendProblem>;

// A cache is only sure to be aligned to 4 bytes. The words are volatile so that the two paths cannot be merged into the
// narrow one.
template <DType kType>
__device__ __forceinline__ void store_run(const StoredRun<kType>& run, std::byte* row, int32_t channel, bool aligned) {
  if (aligned) return run.template store<true>(row, channel);
  auto* words = reinterpret_cast<volatile uint32_t*>(row + channel * run.kElementBytes);
#pragma unroll
  for (int word = 0; word < run.kWords; ++word) words[word] = run.words[word];
}

using Floats = StoredRun<DType::kFloat32>;

// For a run past the quantised channels of a layout with a scale for each group.
template <bool kNanIfInfinite>
__device__ __forceinline__ void store_plain_run(const Layout& layout, Destination to, int32_t channel,
                                                const Floats& values, bool aligned) {
  store_run(ConvertTo<DType::kBFloat16, kNanIfInfinite>()(values), in_global(to.row) + layout.plain.offset,
            channel - layout.quantized.channels, aligned);
}

template <int kRuns>
struct RowPart {
  Run runs[kRuns];
};

// Quantises any values. It is out of line and takes a whole row, so that no register must outlive a call.
template <int kRuns>
__device__ __noinline__ void store_slowly(const AppendProblem& problem, Destination to, RowPart<kRuns> part,
                                          int32_t first_channel, int32_t step) {
  const CacheView& cache = problem.cache;
  const Layout& layout = cache.layout;
#pragma unroll 1
  for (int run = 0; run < kRuns; ++run) {
    const Floats values = Floats::pack(part.runs[run]);
    const int32_t channel = first_channel + run * step;
    const bool has_groups = layout.scales.type != ScaleType::kWholeCache;
    const auto [bytes, scale] = has_groups ? quantized_slowly(values, layout.scales.group_channels, problem.scale_rule)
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

// For every latent layout. The last run is the rotary part. With a special pattern, the cache is 16-byte aligned.
template <DType kType, int kRowLanes, class ItsPattern>
class LatentWorker {
 public:
  using Pattern = ItsPattern;
  static constexpr int kLanes = kRowLanes;
  using Problem = AppendProblem;
  static constexpr int kMaxWidth = kMlaHead.key_width;
  static constexpr int kMinCtasPerSm = kIsSpecial<Pattern> && kLanes == kWarpSize ? 7 : 5;

  __device__ __forceinline__ LatentWorker(const Params& params, const TaskIndex& task, int /*lanes*/, int lane)
      : own_(LaneRuns<kRuns>::in_order(kLanes, lane, params.problem.norm_rope.rotation)),
        latent_(params.problem.values.row(static_cast<uint32_t>(task.row))),
        rope_(params.problem.rope.row(static_cast<uint32_t>(task.row))) {}

  __device__ __forceinline__ int32_t rotated_channel() const { return own_.rotated_channel; }

  __device__ __forceinline__ void load(const AppendProblem& problem) {
#pragma unroll
    for (int run = 0; run < kRopeRun; ++run) stored_[run] = Stored::template load<true>(latent_, own_.channels[run]);
    stored_[kRopeRun] = {};
    if (exists(problem.cache.layout, kRopeRun))
      stored_[kRopeRun] = Stored::template load<true>(rope_, own_.channels[0]);
  }

  __device__ __forceinline__ void finish(const Params& params, const Preparation<kMaxWidth>& preparation,
                                         const Destination& destination) const {
    Run runs[kRuns];
    preparation.template apply<kWarpSize / kLanes>(own_, stored_, runs);
    const CacheView& cache = params.problem.cache;
    if (cache.layout.quantized.channels > 0) {
      store_quantized(params.problem, destination, runs);
    } else if (cache.layout.plain.dtype == DType::kBFloat16) {
      store_alike(cache, destination, runs, ConvertTo<DType::kBFloat16>());
    } else {
      store_alike(cache, destination, runs, ConvertTo<DType::kFloat16>());
    }
  }

 private:
  static constexpr int kSpan = kLanes * kRunChannels;
  static constexpr int kRopeRun = kMlaHead.value_width / kSpan;
  static constexpr int kRuns = kRopeRun + 1;
  static_assert(kSpan % kLatentRotationSpan == 0 && kSpan % kMaxGroupChannels == 0);
  using Stored = StoredRun<kType>;

  __device__ __forceinline__ static bool is_aligned(const CacheView& cache) {
    return kIsSpecial<Pattern> || cache.rows_aligned();
  }

  __device__ __forceinline__ bool exists(const Layout& layout, int run) const {
    return run < kRopeRun || own_.channels[run] < layout.width();
  }

  template <class Convert>
  __device__ __forceinline__ void store_alike(const CacheView& cache, Destination to, const Run (&runs)[kRuns],
                                              const Convert& convert) const {
    if (to.row == nullptr) return;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (!exists(cache.layout, run)) continue;
      store_run(convert(Floats::pack(runs[run])), in_global(to.row), own_.channels[run], is_aligned(cache));
    }
  }

  __device__ __forceinline__ void store_quantized(const AppendProblem& problem, Destination to,
                                                  const Run (&runs)[kRuns]) const {
    const CacheView& cache = problem.cache;
    float largest[kRuns];
    float overall = 0.0F;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      largest[run] = max_abs(Floats::pack(runs[run]));
      overall = fmaxf(overall, largest[run]);
    }
    if (__builtin_expect(__any_sync(kAllLanes, needs_slow_division(overall, cache.whole_cache_scale)), 0)) {
      RowPart<kRuns> part;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) part.runs[run] = runs[run];
      return store_slowly(problem, to, part, own_.channels[0], kSpan);
    }
    if (cache.layout.scales.type == ScaleType::kWholeCache) {
      const Divider divider = Divider::by(cache.whole_cache_scale);
      return store_alike(cache, to, runs, [&](const Floats& values) { return divided(values, divider); });
    }
    float scales[kRopeRun];
#pragma unroll
    for (int run = 0; run < kRopeRun; ++run) {
      scales[run] = exact_group_scale<kRunChannels>(largest[run], cache.layout.scales.group_channels);
    }
    if (to.row == nullptr) return;
    if (problem.scale_rule == ScaleRule::kAmax) return store_groups<ScaleRule::kAmax>(cache, to, runs, scales);
    store_groups<ScaleRule::kPow2>(cache, to, runs, scales);
  }

  // Each of a group's first lanes stores the scale of one run.
  template <ScaleRule kRule>
  __device__ __forceinline__ void store_groups(const CacheView& cache, Destination to, const Run (&runs)[kRuns],
                                               const float (&exact_scales)[kRopeRun]) const {
    const Layout& layout = cache.layout;
    const int32_t scaled_run = own_.channels[0] / kRunChannels & (kRopeRun - 1);
    float own_scale = 0.0F;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Floats values = Floats::pack(runs[run]);
      const int32_t channel = own_.channels[run];
      if (run < kRopeRun) {
        const auto [bytes, scale] = quantized_quickly(values, exact_scales[min_of(run, kRopeRun - 1)], kRule);
        if (run == scaled_run) own_scale = scale;
        if (channel < layout.quantized.channels) store_run(bytes, in_global(to.row), channel, is_aligned(cache));
      }
      if (run >= kRopeRun - 1 && channel >= layout.quantized.channels && exists(layout, run)) {
        store_plain_run</*kNanIfInfinite=*/false>(layout, to, channel, values, is_aligned(cache));
      }
    }
    const int32_t channel = own_.channels[0] + scaled_run * (kSpan - kRunChannels);
    if ((channel & (layout.scales.group_channels - 1)) == 0 && channel < layout.quantized.channels) {
      store_group_scale(layout.scales, to, channel, own_scale);
    }
  }

  LaneRuns<kRuns> own_;
  const std::byte* latent_;
  const std::byte* rope_;
  Stored stored_[kRuns];
};

// With two runs, a lane has one from each half of the key, and none is idle in a rotation of one half.
template <DType kType, class ItsPattern>
class KeyWorker {
 public:
  using Problem = AppendProblem;
  using Pattern = ItsPattern;
  static constexpr int kRuns = kIsSpecial<Pattern> ? 2 : 1;
  static constexpr int kMaxWidth = kMaxGroupChannels;
  static constexpr int kLanes = kIsSpecial<Pattern> ? kMaxWidth / (kRuns * kRunChannels) : 0;
  static constexpr int kMinCtasPerSm = 6;

  __device__ __forceinline__ KeyWorker(const Params& params, const TaskIndex& task, int lanes, int lane)
      : own_(LaneRuns<kRuns>::in_order(lanes, lane, params.problem.norm_rope.rotation)),
        source_(params.problem.values.row(static_cast<uint32_t>(task.row))) {}

  __device__ __forceinline__ int32_t rotated_channel() const { return own_.rotated_channel; }

  __device__ __forceinline__ void load(const AppendProblem& /*problem*/) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      stored_[run] = StoredRun<kType>::template load<true>(source_, own_.channels[run]);
  }

  __device__ __forceinline__ void finish(const Params& params, const Preparation<kMaxWidth>& preparation,
                                         const Destination& destination) const {
    Run runs[kRuns];
    preparation.apply(own_, stored_, runs);
    const auto [bytes, scale] = quantized_head(params, own_, runs);
    const Destination to = destination;
    if (to.row == nullptr) return;
    const bool aligned = kIsSpecial<Pattern> || params.problem.cache.rows_aligned();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      store_run(bytes.template run<kRunChannels>(run), in_global(to.row), own_.channels[run], aligned);
    }
    if (own_.channels[0] == 0) *reinterpret_cast<float*>(in_global(to.scales)) = scale;
  }

 private:
  LaneRuns<kRuns> own_;
  const std::byte* source_;
  StoredRun<kType> stored_[kRuns];
};

// Up to here, 132 SMs hold a warp for every row at once. Beyond it, half a warp for each takes fewer instructions and
// keeps more bytes in flight. Both give the same bits.
constexpr int32_t kMostRowsWithAWarpEach = 2048;

}  // namespace

Status prepare_and_append(const AppendProblem& problem, const Launch& launch) {
  constexpr DType kBf16 = DType::kBFloat16;
  const DType dtype = problem.values.dtype;
  const int32_t width = problem.cache.layout.width();
  const bool may_be_special = dtype == kBf16 && problem.cache.rows_aligned();
  if (is_key(problem.cache.layout)) {
    if (may_be_special && IndexPattern<true>::matches(problem.norm_rope, width)) {
      return launch_prepare<KeyWorker<kBf16, IndexPattern<true>>>(problem, launch, width);
    }
    return with_float_type(
        dtype, [&](auto type) { return launch_prepare<KeyWorker<type(), AnyPattern>>(problem, launch, width); });
  }
  if (may_be_special && LatentPattern::matches(problem.norm_rope)) {
    return problem.rows <= kMostRowsWithAWarpEach
               ? launch_prepare<LatentWorker<kBf16, kWarpSize, LatentPattern>>(problem, launch, width)
               : launch_prepare<LatentWorker<kBf16, kWarpSize / 2, LatentPattern>>(problem, launch, width);
  }
  return with_float_type(dtype, [&](auto type) {
    return launch_prepare<LatentWorker<type(), kWarpSize, AnyPattern>>(problem, launch, width);
  });
}

}  // namespace sparsemla::gpu::cache
