// append of the latent rows of known models: bf16, with an RMSNorm of 512 channels, and the last 64 rotated or none.
//
// A lane's channels share one scale, and the norm's factor is folded into that scale's reciprocal. An entry's last 64
// channels are spread over all lanes instead, whether they lie within the norm or behind it.
#include <bit>

#include "backends/cuda/cache/fixed_shapes.cuh"
#include "backends/cuda/cache/kernels.h"

namespace sparsemla::gpu::cache {
namespace {

using Params = PrepareParams<AppendProblem>;

constexpr int kNormWidth = kMlaHead.value_width;

// A row is cut into 16 shares of four runs. A lane has a whole share, or its first or its last two runs.
constexpr int kShares = 16;
constexpr int kShareRuns = kNormWidth / kShares / kRunChannels;
constexpr int kRopeQuad = kRopeChannels / kShares;

// With kGrouped the layout has a scale for each group, and a share lies in one. Either way, neighbouring lanes store
// neighbouring 16 bytes.
template <bool kGrouped>
__device__ __forceinline__ uint32_t channel_of(const Layout& layout, uint32_t share, uint32_t run) {
  if constexpr (!kGrouped) return (run * kShares + share) * kRunChannels;
  const uint32_t first = share * kShareRuns * kRunChannels;
  const uint32_t in_group = first & (layout.scales.group_channels - 1);
  return first - in_group / 2 + run / 2 * (layout.scales.group_channels / 2) + run % 2 * kRunChannels;
}

template <int kChannels>
__device__ __forceinline__ StoredChunk<DType::kFloat32, kChannels> times(Chunk<kChannels> chunk, float factor) {
#pragma unroll
  for (float& value : chunk.values) value = __fmul_rn(value, factor);
  return StoredChunk<DType::kFloat32, kChannels>::pack(chunk);
}

// The bytes of quantized(times(chunk, factor), ...), with one multiplication less for each value under a power of two.
template <int kChannels>
__device__ __forceinline__ Quantized<kChannels> quantized_product(const Chunk<kChannels>& chunk, float factor,
                                                                  int32_t group_channels, ScaleRule rule) {
  const auto values = StoredChunk<DType::kFloat32, kChannels>::pack(chunk);
  const float largest = __fmul_rn(max_abs(values), factor);
  if (__builtin_expect(__any_sync(kAllLanes, largest >= kFastDivisionLimit), 0)) {
    return quantized_slowly(times(chunk, factor), group_channels, rule);
  }
  const float exact_scale = exact_group_scale<kChannels>(largest, group_channels);
  if (rule == ScaleRule::kAmax) return quantized_quickly(times(chunk, factor), exact_scale, ScaleRule::kAmax);
  const float scale = rounded_scale(exact_scale, ScaleRule::kPow2);
  return {E4m3Chunk<kChannels>::pack(times(chunk, factor * reciprocal_of_pow2(scale)).unpack()), scale};
}

__device__ __forceinline__ void multiply(float* values, const float4& gains) {
  values[0] = __fmul_rn(values[0], gains.x);
  values[1] = __fmul_rn(values[1], gains.y);
  values[2] = __fmul_rn(values[2], gains.z);
  values[3] = __fmul_rn(values[3], gains.w);
}

template <int kRowLanes, bool kGrouped>
class RmsLatentWorker {
 public:
  using Problem = AppendProblem;
  static constexpr int kLanes = kRowLanes;
  static constexpr int kMinCtasPerSm = kLanes == kShares ? 4 : 7;
  static constexpr int kMaxPasses = kLanes == kShares ? 4 : 1;

  // In the order in which the lanes read them. Each worker fills in one quad.
  struct Table {
    float4 gains[2 * kShareRuns][kShares];
  };
  static_assert(sizeof(Table) == CtaRows::kMaxWorkers * sizeof(float4));

  __device__ __forceinline__ RmsLatentWorker(const Params& params, const TaskIndex& task, int /*lanes*/, int lane)
      : share_(lane / kShareLanes),
        first_run_(lane % kShareLanes * kRuns),
        first_task_(task),
        table_gains_(table_gains_of(params.problem)),
        angles_(share_ * kRopeQuad / 2, 0) {
    have_ready(params.problem.values.row(static_cast<uint32_t>(task.row)));
  }

  __device__ __forceinline__ void load(const AppendProblem& problem) {
    load_task(problem, first_task_);
    table_gains_.load();
  }

  __device__ __forceinline__ void load_task(const AppendProblem& problem, const TaskIndex& task) {
    const Layout& layout = problem.cache.layout;
    const auto row = static_cast<uint32_t>(task.row);
    const std::byte* latent = problem.values.row(row);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) stored_[run] = Stored::load<true>(latent, channel(layout, run));
    const int32_t past_norm = rope_channel(layout) - kNormWidth;
    stored_rope_ = StoredRope::load<true>(problem.rope.row(row) + past_norm * StoredRope::kElementBytes, 0);
  }

  __device__ __forceinline__ void load_angles(const AppendProblem& problem, int32_t table_row) {
    angles_.load(problem.norm_rope.rotation, table_row);
  }

  __device__ __forceinline__ void begin(const Params& params, Table& table) {
    reduce(params);
    table.gains[worker_index() / kShares][worker_index() % kShares] = table_gains_.values();
  }

  // 16 and 32 lanes add in the same order.
  __device__ __forceinline__ void reduce(const Params& params) {
    rope_ = stored_rope_;
    float sums[kRuns] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Run values = stored_[run].unpack();
#pragma unroll
      for (int index = 0; index < kRunChannels; ++index) {
        chunk_.values[run * kRunChannels + index] = values.values[index];
        sums[run] = __fmaf_rn(values.values[index], values.values[index], sums[run]);
      }
    }
    float sum = __fadd_rn(sums[0], sums[1]);
    if constexpr (kRuns == kShareRuns) sum = __fadd_rn(sum, __fadd_rn(sums[2], sums[3]));
    factor_ = rsqrtf(__fmaf_rn(sum_of_lanes<kLanes>(sum), 1.0F / kNormWidth, params.problem.norm_rope.norm.eps));
  }

  __device__ __forceinline__ void finish(const Params& params, const Table& table, const Destination& destination) {
    const CacheView& cache = params.problem.cache;
    const Layout& layout = cache.layout;
    const Destination to = destination;
#pragma unroll
    for (int quad = 0; quad < 2 * kRuns; ++quad)
      multiply(chunk_.values + 4 * quad, table.gains[2 * first_run_ + quad][share_]);
    if constexpr (kGrouped) {
      store_groups(params.problem, to);
      if (to.row == nullptr || layout.plain.channels == 0 || first_run_ != 0) return;
      const ConvertTo<DType::kBFloat16, /*kNanIfInfinite=*/true> to_plain{};
      to_plain(prepared_rope(layout, table))
          .template store<true>(in_global(to.row) + layout.plain.offset, share_ * kRopeQuad);
    } else if (layout.quantized.channels > 0) {
      store_alike(layout, to, table, [&](const auto& values) { return quantized_by(values, cache.whole_cache_scale); });
    } else if (layout.plain.dtype == DType::kBFloat16) {
      store_alike(layout, to, table, ConvertTo<DType::kBFloat16>());
    } else {
      store_alike(layout, to, table, ConvertTo<DType::kFloat16>());
    }
  }

 private:
  static constexpr int kShareLanes = kLanes / kShares;
  static constexpr int kRuns = kShareRuns / kShareLanes;
  using Stored = StoredRun<DType::kBFloat16>;
  using StoredRope = StoredChunk<DType::kBFloat16, kRopeQuad>;
  using Rope = StoredChunk<DType::kFloat32, kRopeQuad>;

  __device__ __forceinline__ static NormQuad table_gains_of(const AppendProblem& problem) {
    const NormView& norm = problem.norm_rope.norm;
    const uint32_t quad = worker_index() / kShares;
    const uint32_t first = channel_of<kGrouped>(problem.cache.layout, worker_index() % kShares, quad / 2);
    return {norm.weight, static_cast<int32_t>(first + quad % 2 * 4), /*is_gain=*/true, norm.unit_offset};
  }

  __device__ __forceinline__ uint32_t channel(const Layout& layout, int run) const {
    return channel_of<kGrouped>(layout, share_, first_run_ + run);
  }

  __device__ __forceinline__ int32_t rope_channel(const Layout& layout) const {
    return layout.width() - kRopeChannels + static_cast<int32_t>(share_) * kRopeQuad;
  }

  // Within the norm, the last 64 channels are the last two shares of groups of 64, or the end of every last run.
  __device__ __forceinline__ float4 rope_gains(const Table& table) const {
    if constexpr (kGrouped) return table.gains[share_ / 8 * 4 + share_ % 4][kShares - 2 + share_ / 4 % 2];
    return table.gains[2 * (kShareRuns - 1) + share_ % 2][kShares / 2 + share_ / 2];
  }

  __device__ __forceinline__ Rope prepared_rope(const Layout& layout, const Table& table) const {
    Chunk<kRopeQuad> rope = rope_.unpack();
    if (layout.width() == kNormWidth) {
      multiply(rope.values, rope_gains(table));
      rope = times(rope, factor_).unpack();
    }
    if (angles_.rotates()) {
      angles_.rotate(0, rope.values[0], rope.values[1]);
      angles_.rotate(1, rope.values[2], rope.values[3]);
    }
    return Rope::pack(rope);
  }

  __device__ __forceinline__ void store_groups(const AppendProblem& problem, Destination to) const {
    const Layout& layout = problem.cache.layout;
    const auto [bytes, scale] = quantized_product(chunk_, factor_, layout.scales.group_channels, problem.scale_rule);
    const uint32_t first = channel(layout, 0);
    if (to.row == nullptr || first >= layout.quantized.channels) return;
#pragma unroll
    for (int run = 0; run < kRuns; run += 2) {
      bytes.template run<kWideChunk>(run / 2).template store<true>(in_global(to.row), channel(layout, run));
    }
    if ((first & (layout.scales.group_channels - 1)) == 0) store_group_scale(layout.scales, to, first, scale);
  }

  template <class Convert>
  __device__ __forceinline__ void store_alike(const Layout& layout, Destination to, const Table& table,
                                              const Convert& convert) const {
    if (to.row == nullptr) return;
    const auto stored = convert(times(chunk_, factor_));
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (run == kRuns - 1 && channel(layout, run) >= layout.width() - kRopeChannels) continue;
      stored.template run<kRunChannels>(run).template store<true>(in_global(to.row), channel(layout, run));
    }
    if (first_run_ == 0)
      convert(prepared_rope(layout, table)).template store<true>(in_global(to.row), rope_channel(layout));
  }

  uint32_t share_;
  uint32_t first_run_;
  TaskIndex first_task_;
  NormQuad table_gains_;
  PairAngles<kRopeQuad / 2, 1> angles_;
  Stored stored_[kRuns];  // `reduce` empties these two, so the next task can be loaded.
  StoredRope stored_rope_;
  StoredRope rope_;
  Chunk<kRuns * kRunChannels> chunk_;
  float factor_ = 0.0F;
};

bool has_groups(const Layout& layout) {
  return layout.scales.type == ScaleType::kFloat32 || layout.scales.type == ScaleType::kE8m0;
}

template <class Worker>
Status launch_passes(const AppendProblem& problem, const Launch& launch) {
  constexpr int32_t kRowsOfAPass = 4096;  // About four CTAs for each of 132 SMs.
  const auto wanted = static_cast<int>(std::bit_ceil(static_cast<uint32_t>(ceil_div(problem.rows, kRowsOfAPass))));
  const int passes = min_of(wanted, Worker::kMaxPasses);
  return launch_prepare<Worker>(problem, launch, problem.cache.layout.width(), /*tasks_per_row=*/1, passes);
}

// A whole warp finishes a row soonest. With more rows the instructions count: half a warp takes fewer, and fewer still
// if it shares its set-up among several rows. All give the same bits.
template <bool kGrouped>
Status launch_rows(const AppendProblem& problem, const Launch& launch) {
  constexpr int32_t kMostRowsWithAWarpEach = 512;
  return problem.rows <= kMostRowsWithAWarpEach ? launch_passes<RmsLatentWorker<kWarpSize, kGrouped>>(problem, launch)
                                                : launch_passes<RmsLatentWorker<kShares, kGrouped>>(problem, launch);
}

}  // namespace

bool suits_rms_latent(const AppendProblem& problem) {
  const auto& [norm, rotation] = problem.norm_rope;
  const Layout& layout = problem.cache.layout;
  if (problem.values.dtype != DType::kBFloat16 || !problem.cache.rows_aligned() || !is_latent_rms(norm)) return false;
  const bool rotates_rope = is_usual(rotation) && rotation.interleaved && rotation.channels.end == layout.width();
  if (rotation.given() && !rotates_rope) return false;
  if (!has_groups(layout)) return true;
  if (layout.plain.channels == 0) return !rotation.given();
  return layout.plain.channels == kRopeChannels &&
         (layout.width() > kNormWidth || layout.scales.group_channels == kRopeChannels);
}

Status append_rms_latent(const AppendProblem& problem, const Launch& launch) {
  return has_groups(problem.cache.layout) ? launch_rows<true>(problem, launch) : launch_rows<false>(problem, launch);
}

}  // namespace sparsemla::gpu::cache
