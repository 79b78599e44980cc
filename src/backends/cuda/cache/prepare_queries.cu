// quantize_index_queries with a norm or a rotation.
#include "backends/cuda/cache/kernels.h"
#include "backends/cuda/cache/prepare.cuh"

namespace sparsemla::gpu::cache {
namespace {

using Params = PrepareParams<QuantizeQueriesProblem>;

// A task's first lanes each take the weight of one of its heads. With a special pattern, the results are 16-byte
// aligned.
template <DType kType, int kTaskHeads, class ItsPattern>
class QueryWorker {
 public:
  using Problem = QuantizeQueriesProblem;
  using Pattern = ItsPattern;
  static constexpr int kRuns = kIsSpecial<Pattern> ? 2 : 1;
  static constexpr int kMaxWidth = kMaxGroupChannels;
  static constexpr int kLanes = kIsSpecial<Pattern> ? kMaxWidth / (kRuns * kRunChannels) : 0;
  static constexpr int kMinCtasPerSm = kTaskHeads > 2 ? 4 : 5;
  static_assert(kTaskHeads <= kMinRowLanes);

  __device__ __forceinline__ QueryWorker(const Params& params, const TaskIndex& task, int lanes, int lane)
      : own_(LaneRuns<kRuns>::in_order(lanes, lane, params.problem.norm_rope.rotation)),
        row_(task.row),
        first_head_(task.in_row * kTaskHeads),
        heads_(task.exists ? min(params.problem.heads - first_head_, kTaskHeads) : 0),
        lane_(lane) {}

  __device__ __forceinline__ int32_t rotated_channel() const { return own_.rotated_channel; }

  __device__ __forceinline__ void load(const Problem& problem) {
    const std::byte* first = problem.q.row(row_, first_head_);
#pragma unroll
    for (int head = 0; head < kTaskHeads; ++head) {
      const std::byte* source = head < heads_ ? first + head * problem.q.strides[1] : first;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        stored_[head][run] = StoredRun<kType>::template load<true>(source, own_.channels[run]);
      }
    }
    if (lane_ >= heads_) return;
    // Converting it here would wait for it.
    const std::byte* weights = problem.weights.row(row_);
    if (problem.weights.dtype == DType::kFloat32) {
      weight_bits_ = reinterpret_cast<const uint32_t*>(weights)[first_head_ + lane_];
    } else {
      weight_bits_ = reinterpret_cast<const uint16_t*>(weights)[first_head_ + lane_];
    }
  }

  __device__ __forceinline__ void finish(const Params& params, const Preparation<kMaxWidth>& preparation,
                                         const Destination& /*destination*/) const {
    const Problem& problem = params.problem;
    uint8_t* out = problem.out_q.row(row_, first_head_);
    float own_scale = 0.0F;
#pragma unroll
    for (int head = 0; head < kTaskHeads; ++head) {
      Run runs[kRuns];
      preparation.apply(own_, stored_[head], runs);
      const auto [bytes, scale] = quantized_head(params, own_, runs);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (head >= heads_) continue;
        bytes.template run<kRunChannels>(run).template store<kIsSpecial<Pattern>>(
            out + head * problem.out_q.inner_stride, own_.channels[run]);
      }
      if (head == lane_) own_scale = scale;
    }
    if (lane_ >= heads_) return;
    problem.out_weights.row(row_)[first_head_ + lane_] =
        weight(problem.weights.dtype) * own_scale * problem.weight_scale;
  }

 private:
  __device__ __forceinline__ float weight(DType dtype) const {
    if (dtype == DType::kFloat16) return ptx::unpack_pair<DType::kFloat16>(weight_bits_).x;
    return __uint_as_float(dtype == DType::kBFloat16 ? weight_bits_ << 16 : weight_bits_);
  }

  LaneRuns<kRuns> own_;
  uint32_t row_;
  int32_t first_head_;
  int32_t heads_;
  int32_t lane_;
  uint32_t weight_bits_ = 0;
  StoredRun<kType> stored_[kTaskHeads][kRuns];
};

template <DType kType, int kTaskHeads, class Pattern>
Status launch_queries(const QuantizeQueriesProblem& problem, const Launch& launch) {
  return launch_prepare<QueryWorker<kType, kTaskHeads, Pattern>>(problem, launch, problem.width,
                                                                 ceil_div(problem.heads, kTaskHeads));
}

// Up to here, 132 SMs hold a task for every head at once. Beyond it, four heads share a task's set-up and angles.
constexpr int32_t kMostHeadsWithATaskEach = 8192;

}  // namespace

Status prepare_and_quantize_queries(const QuantizeQueriesProblem& problem, const Launch& launch) {
  using Pattern = IndexPattern</*kHasNorm=*/false>;
  constexpr DType kBf16 = DType::kBFloat16;
  const Cube<uint8_t>& out = problem.out_q;
  const bool aligned = (reinterpret_cast<uintptr_t>(out.data) | out.outer_stride | out.inner_stride) % 16 == 0;
  if (problem.q.dtype == kBf16 && aligned && Pattern::matches(problem.norm_rope, problem.width)) {
    return problem.rows * problem.heads <= kMostHeadsWithATaskEach ? launch_queries<kBf16, 1, Pattern>(problem, launch)
                                                                   : launch_queries<kBf16, 4, Pattern>(problem, launch);
  }
  return with_float_type(problem.q.dtype,
                         [&](auto type) { return launch_queries<type(), 2, AnyPattern>(problem, launch); });
}

}  // namespace sparsemla::gpu::cache
