// Each lane writes the very channels that it has read, so a call may work in place.
#include "backends/cuda/cache/kernels.h"
#include "backends/cuda/cache/prepare.cuh"

namespace sparsemla::gpu::cache {
namespace {

using Params = PrepareParams<NormRopeProblem>;

static_assert(kMaxRotatedChannels <= kWarpSize * kRunChannels, "a rotation must fit in one run of a warp");

// RMSNorm of 512 channels without a bias, and interleaved pairs if there is a rotation. With these as constants, a
// worker has about a third fewer instructions.
struct LatentOptions {
  static constexpr int32_t kWidth = kMlaHead.value_width;

  static bool match(const NormRopeView& view) {
    return is_latent_rms(view.norm) && (view.rotation.interleaved || !view.rotation.given());
  }

  __device__ __forceinline__ static NormRopeView options(const NormRopeProblem& problem) {
    NormRopeView view = problem.norm_rope;
    view.norm.channels = {0, kWidth};
    view.norm.centered = false;
    view.norm.bias.data = nullptr;
    view.rotation.interleaved = true;
    return view;
  }
};

template <DType kType, int kRuns, int kTaskHeads, class Options>
class HeadRows : public Options {
 public:
  using Problem = NormRopeProblem;
  static constexpr int kLanes = kRuns > 1 ? kWarpSize : 0;
  static constexpr int kMaxWidth = kRuns * kWarpSize * kRunChannels;
  static constexpr int kMinCtasPerSm = kRuns <= 2 && size_of(kType) == 2 ? 6 : (kRuns <= 3 ? 4 : 3);

  __device__ __forceinline__ HeadRows(const Params& params, const TaskIndex& task, int lanes, int lane)
      : own_(LaneRuns<kRuns>::from_rotation(lanes, lane, params.problem.norm_rope.rotation, width(params.problem))),
        row_(task.row),
        first_head_(task.in_row * kTaskHeads),
        heads_(task.exists ? min(params.problem.heads - first_head_, kTaskHeads) : 0) {}

  __device__ __forceinline__ int32_t rotated_channel() const { return own_.rotated_channel; }

  __device__ __forceinline__ void load(const Problem& problem) {
    const std::byte* first = problem.x.row(row_, first_head_);
#pragma unroll
    for (int head = 0; head < kTaskHeads; ++head) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        stored_[head][run] = {};
        if (!exists(problem, head, run)) continue;
        stored_[head][run] = Stored::template load<true>(first + head * problem.x.strides[1], own_.channels[run]);
      }
    }
  }

  __device__ __forceinline__ void finish(const Params& params, const Preparation<kMaxWidth>& preparation,
                                         const Destination& /*destination*/) const {
    const Problem& problem = params.problem;
    std::byte* first = problem.out.row(row_, first_head_);
#pragma unroll
    for (int head = 0; head < kTaskHeads; ++head) {
      if (head > 0 && head >= problem.heads) break;
      Run runs[kRuns];
      preparation.apply(own_, stored_[head], runs);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (!exists(problem, head, run)) continue;
        Stored::pack(runs[run]).template store<true>(first + head * problem.out.strides[1], own_.channels[run]);
      }
    }
  }

 private:
  using Stored = StoredRun<kType>;
  static constexpr bool kHasMaxWidth = std::is_same_v<Options, LatentOptions>;

  __device__ __forceinline__ static int32_t width(const Problem& problem) {
    return kHasMaxWidth ? kMaxWidth : problem.width;
  }

  __device__ __forceinline__ bool exists(const Problem& problem, int head, int run) const {
    return head < heads_ && (kHasMaxWidth || own_.channels[run] < problem.width);
  }

  LaneRuns<kRuns> own_;
  uint32_t row_;
  int32_t first_head_;
  int32_t heads_;
  Stored stored_[kTaskHeads][kRuns];
};

template <DType kType, int kRuns, int kTaskHeads, class Options = AnyOptions>
Status launch_heads(const NormRopeProblem& problem, const Launch& launch) {
  return launch_prepare<RunWorker<HeadRows<kType, kRuns, kTaskHeads, Options>>>(problem, launch, problem.width,
                                                                                ceil_div(problem.heads, kTaskHeads));
}

}  // namespace

// The narrower a head is, the more of them a task takes, so that each lane has 64 bytes or more in flight.
Status norm_rope(const NormRopeProblem& problem, const Launch& launch) {
  constexpr int kWarpChannels = kWarpSize * kRunChannels;
  if (problem.x.dtype == DType::kBFloat16 && problem.width == LatentOptions::kWidth &&
      LatentOptions::match(problem.norm_rope)) {
    return launch_heads<DType::kBFloat16, LatentOptions::kWidth / kWarpChannels, 2, LatentOptions>(problem, launch);
  }
  return with_float_type(problem.x.dtype, [&](auto type) {
    constexpr int kPerWord = 4 / size_of(type());
    if (problem.width <= kWarpChannels) return launch_heads<type(), 1, 2 * kPerWord>(problem, launch);
    if (problem.width <= 3 * kWarpChannels) return launch_heads<type(), 3, kPerWord>(problem, launch);
    return launch_heads<type(), kMaxNormRopeWidth / kWarpChannels, 1>(problem, launch);
  });
}

}  // namespace sparsemla::gpu::cache
