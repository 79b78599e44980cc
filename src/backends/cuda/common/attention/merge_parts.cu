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

// A warp has kWarpSlabs slabs of a line and kInFlight parts of them at a time, and kWays warps share the parts.
template <int kWays, int kWarpSlabs, int kInFlight>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2) merge_kernel(const __grid_constant__ Params params) {
  constexpr int kLineTasks = kSlabs / kWarpSlabs;
  const AttentionProblem& problem = params.problem;
  let_next_kernel_start();
  wait_for_earlier_kernels();

  const auto task = static_cast<int32_t>((blockIdx.x * kWarps + warp_index()) / kWays);
  const int32_t line = task / kLineTasks;
  const int first_vector = task % kLineTasks * kWarpSize + lane_index();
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
    // Lane i weighs part i of this round.
    const int64_t own_part = first + lane_index() % kInFlight * kWays;
    const SoftmaxTotals own = own_part < parts.count ? parts.totals[own_part * parts.stride] : SoftmaxTotals{};
    float4 values[kInFlight][kWarpSlabs] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int part = first + i * kWays;
#pragma unroll
      for (int slab = 0; slab < kWarpSlabs; ++slab) {
        if (part < parts.count) values[i][slab] = parts.values[part * parts.stride * kLineVectors + slab * kWarpSize];
      }
    }
    // Comes after the first loads so as to wait for memory along with them.
    if (first == way) {
      all = parts.combine_totals();
      factor = output_factor(problem, head, all);
    }
    const float own_weight = own.mass == 0.0F ? 0.0F : own.mass * fast_exp2(own.reference - all.reference) * factor;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = __shfl_sync(kAllLanes, own_weight, i);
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

template <int kWays, int kWarpSlabs, int kInFlight>
Status launch_merge(const Launch& launch, const Params& params) {
  const int warps = params.partition.merged_rows() * params.problem.heads * (kSlabs / kWarpSlabs) * kWays;
  return launch_kernel<merge_kernel<kWays, kWarpSlabs, kInFlight>>(
      launch, {.blocks = ceil_div(warps, kWarps), .threads = kWarps * kWarpSize}, params);
}

}  // namespace

// The aim is one trip to memory with as few warps as that allows.
Status merge_parts(const Launch& launch, const Params& params, int usual_parts) {
  if (usual_parts <= 4) return launch_merge<1, kSlabs, 4>(launch, params);
  if (usual_parts <= 16 || params.problem.batch_invariant) return launch_merge<1, 1, 16>(launch, params);
  return usual_parts <= 32 ? launch_merge<kWarps, 1, 4>(launch, params) : launch_merge<kWarps, 1, 16>(launch, params);
}

}  // namespace sparsemla::gpu::attention
