#include "backends/cuda/common/attention/steps.h"
#include "backends/cuda/common/attention/totals.cuh"
#include "backends/cuda/common/pairs.cuh"
#include "backends/cuda/common/warp.cuh"

namespace sparsemla::gpu::attention {
namespace {

constexpr int kWarps = 8;
constexpr int kLineVectors = kValueChannels / 4;
constexpr int kSlabs = kLineVectors / kWarpSize;  // A slab is the channels that a warp reads at once.

// The parts of one head of one row.
struct Parts {
  const SoftmaxTotals* totals;
  const float4* values;
  int32_t stride;  // In lines.
  int32_t count;

  // By a whole warp.
  __device__ SoftmaxTotals combine_totals() const {
    SoftmaxTotals all{kNoReference, 0.0F, -kInfinity};
    for (int part = lane_index(); part < count; part += kWarpSize) all = combine(all, totals[int64_t{part} * stride]);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      all = combine(
          all, {__shfl_xor_sync(kAllLanes, all.reference, distance), __shfl_xor_sync(kAllLanes, all.mass, distance),
                __shfl_xor_sync(kAllLanes, all.peak, distance)});
    }
    return all;
  }

  // Symmetric to the bit, so all lanes agree.
  __device__ static SoftmaxTotals combine(const SoftmaxTotals& a, const SoftmaxTotals& b) {
    const float reference = fmaxf(a.reference, b.reference);
    const float mass = __fadd_rn(__fmul_rn(a.mass, fast_exp2(a.reference - reference)),
                                 __fmul_rn(b.mass, fast_exp2(b.reference - reference)));
    return {reference, mass, fmaxf(a.peak, b.peak)};
  }
};

__device__ void add_scaled(float4& sum, const float4& value, float weight) {
  sum = {fmaf(value.x, weight, sum.x), fmaf(value.y, weight, sum.y), fmaf(value.z, weight, sum.z),
         fmaf(value.w, weight, sum.w)};
}

// kWays warps share the parts of one slab of a line; or, for one way, each warp has a whole line.
template <int kWays>
__global__ void __launch_bounds__(kWarps* kWarpSize) merge_kernel(const __grid_constant__ Params params) {
  constexpr int kWarpSlabs = kWays == 1 ? kSlabs : 1;
  constexpr int kInFlight = kWays == 1 ? 3 : 4;
  const AttentionProblem& problem = params.problem;
  let_next_kernel_start();
  wait_for_earlier_kernels();

  const auto line = static_cast<int32_t>(kWays == 1 ? blockIdx.x * kWarps + warp_index() : blockIdx.x / kSlabs);
  const int first_vector = (kWays == 1 ? 0 : static_cast<int>(blockIdx.x % kSlabs) * kWarpSize) + lane_index();
  const int way = warp_index() % kWays;
  if (params.heads.quotient(line) >= params.partition.merged_rows()) return;
  const RowSlots slots = params.partition.merged_row(params.heads.quotient(line));
  if (slots.count == 0) return;
  const int32_t head = params.heads.remainder(line);
  const int64_t first_line = params.partials.line(slots.first, slots.member * problem.heads + head);
  const Parts parts{params.partials.totals + first_line,
                    reinterpret_cast<const float4*>(params.partials.values) + first_line * kLineVectors + first_vector,
                    params.partials.slot_lines, slots.count};

  SoftmaxTotals all;
  float factor = 0.0F;
  float4 sums[kWarpSlabs] = {};
  for (int first = way; first == way || first < parts.count; first += kWays * kInFlight) {
    SoftmaxTotals totals[kInFlight];
    float4 values[kInFlight][kWarpSlabs] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t part = first + i * kWays;
      if (part >= parts.count) continue;
      totals[i] = parts.totals[part * parts.stride];
#pragma unroll
      for (int slab = 0; slab < kWarpSlabs; ++slab)
        values[i][slab] = parts.values[part * parts.stride * kLineVectors + slab * kWarpSize];
    }
    // Comes after the first loads so as to wait for memory along with them.
    if (first == way) {
      all = parts.combine_totals();
      factor = output_factor(problem, head, all);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (totals[i].mass == 0.0F) continue;
      const float weight = totals[i].mass * fast_exp2(totals[i].reference - all.reference) * factor;
#pragma unroll
      for (int slab = 0; slab < kWarpSlabs; ++slab) add_scaled(sums[slab], values[i][slab], weight);
    }
  }

  if constexpr (kWays > 1) {
    __shared__ float4 way_sums[kWays][kWarpSize];
    way_sums[way][lane_index()] = sums[0];
    __syncthreads();
    if (way > 0) return;
#pragma unroll
    for (int other = 1; other < kWays; ++other) add_scaled(sums[0], way_sums[other][lane_index()], 1.0F);
  }
  auto* out = reinterpret_cast<uint2*>(problem.out.row(slots.row, head)) + first_vector;
#pragma unroll
  for (int slab = 0; slab < kWarpSlabs; ++slab) {
    const float4& sum = sums[slab];
    out[slab * kWarpSize] = {pack_pair(problem.dtype, sum.x, sum.y), pack_pair(problem.dtype, sum.z, sum.w)};
  }
  if (first_vector == 0) store_totals(problem, slots.row, head, all);
}

}  // namespace

Status merge_parts(const Launch& launch, const Params& params, bool many_parts) {
  const int lines = params.partition.merged_rows() * params.problem.heads;
  constexpr int kThreads = kWarps * kWarpSize;
  if (many_parts)
    return launch_kernel<merge_kernel<kWarps>>(launch, {.blocks = lines * kSlabs, .threads = kThreads}, params);
  return launch_kernel<merge_kernel<1>>(launch, {.blocks = ceil_div(lines, kWarps), .threads = kThreads}, params);
}

}  // namespace sparsemla::gpu::attention
