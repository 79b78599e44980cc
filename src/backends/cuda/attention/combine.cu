#include "backends/cuda/attention/steps.h"
#include "backends/cuda/attention/totals.cuh"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/pairs.cuh"

namespace sparsemla::gpu::attention {
namespace {

constexpr int kLineVectors = kMlaHead.value_width / 4;
constexpr int kSlabs = kLineVectors / kWarpSize;  // A slab is the channels that a warp reads at once.

// A warp has kWarpSlabs slabs of a line and kInFlight parts of them at a time, and kWays warps share the parts.
template <int kWayCount, int kSlabCount, int kPartCount>
struct Shape {
  static constexpr int kWays = kWayCount;
  static constexpr int kWarpSlabs = kSlabCount;
  static constexpr int kInFlight = kPartCount;
  static constexpr int kWarps = max_of(kWays, 4);
  static constexpr int kLineTasks = kSlabs / kWarpSlabs;
};

__device__ void add_scaled(float4& sum, const float4& value, float weight) {
  sum = {fmaf(value.x, weight, sum.x), fmaf(value.y, weight, sum.y), fmaf(value.z, weight, sum.z),
         fmaf(value.w, weight, sum.w)};
}

__device__ SoftmaxTotals load_totals_if(bool wanted, const SoftmaxTotals* from) {
  SoftmaxTotals totals{kNoReference, 0.0F, -kInfinity};
  ptx::load_if(wanted, &from->reference, totals.reference, totals.mass, totals.peak);
  return totals;
}

// The parts of one head of one row that a warp merges.
struct Parts {
  const SoftmaxTotals* totals;
  const float4* values;
  int64_t stride;  // In lines.
  int32_t count;

  // Given the totals of the part with the lane's number. Leaves the mass at 0.
  __device__ SoftmaxTotals largest_totals(SoftmaxTotals all) const {
#pragma unroll 1
    for (int first = kWarpSize; first < count; first += kWarpSize) {
      const SoftmaxTotals own = load_totals_if(first + lane_index() < count, totals + (first + lane_index()) * stride);
      all = {fmaxf(all.reference, own.reference), 0.0F, fmaxf(all.peak, own.peak)};
    }
    return {largest_in_warp(all.reference), 0.0F, largest_in_warp(all.peak)};
  }

  // Adds in order, so empty parts change no bit wherever they stand. It waits for earlier kernels once its addresses
  // are ready, and `more_loads` share its first trip to memory.
  template <int kInFlight, int kWarpSlabs, class MoreLoads>
  __device__ SoftmaxTotals add_to(float4 (&sums)[kWarpSlabs], const MoreLoads& more_loads) const {
    SoftmaxTotals all;
    const SoftmaxTotals* own_totals = totals + lane_index() * stride;
    const float4* next = values;
    int first = 0;
#pragma unroll 1
    do {
      float4 loaded[kInFlight][kWarpSlabs] = {};
      if (first == 0) ptx::pdl_wait();
      const SoftmaxTotals own = load_totals_if(first + lane_index() < count, own_totals);
      own_totals += kInFlight * stride;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, next += stride * kLineVectors) {
#pragma unroll
        for (int slab = 0; slab < kWarpSlabs; ++slab)
          ptx::load_if(first + i < count, next + slab * kWarpSize, loaded[i][slab]);
      }
      if (first == 0) {
        more_loads();
        all = largest_totals(own);
      }
      const float own_weight = own.mass * ptx::exp2_approx(own.reference - all.reference);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float weight = __shfl_sync(kAllLanes, own_weight, i);
        all.mass += weight;
#pragma unroll
        for (int slab = 0; slab < kWarpSlabs; ++slab) add_scaled(sums[slab], loaded[i][slab], weight);
      }
      first += kInFlight;
    } while (first < count);
    return all;
  }
};

// By the whole block. Only the first warp gets the result.
template <int kWays>
__device__ void merge_ways(float4& sum, SoftmaxTotals& all) {
  __shared__ float4 sums[kWays][kWarpSize];
  __shared__ float4 totals[kWays];
  sums[warp_index()][lane_index()] = sum;
  totals[warp_index()] = {all.reference, all.mass, all.peak};
  __syncthreads();
  if (warp_index() > 0) return;
#pragma unroll
  for (const float4& way : totals) all = {fmaxf(all.reference, way.x), 0.0F, fmaxf(all.peak, way.z)};
  sum = {};
#pragma unroll
  for (int way = 0; way < kWays; ++way) {
    const float factor = ptx::exp2_approx(totals[way].x - all.reference);
    all.mass = fmaf(totals[way].y, factor, all.mass);
    add_scaled(sum, sums[way][lane_index()], factor);
  }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kWarps* kWarpSize, 1) merge_kernel(const __grid_constant__ Params params) {
  const AttentionProblem& problem = params.problem;
  ptx::pdl_launch_dependents();
  // The shuffle tells the compiler that a warp stays together.
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  const auto task = static_cast<int32_t>((blockIdx.x * Shape::kWarps + warp) / Shape::kWays);
  const int32_t line = task / Shape::kLineTasks;
  const int32_t head = params.heads.remainder(line);
  const int first_vector = task % Shape::kLineTasks * Shape::kWarpSlabs * kWarpSize + lane_index();
  const int way = static_cast<unsigned>(warp) % Shape::kWays;
  const bool live = params.heads.quotient(line) < params.partition.merged_rows();

  // Only a plan lies in memory. Otherwise the addresses are ready before the parts are.
  if (params.partition.balanced()) ptx::pdl_wait();
  const RowSlots slots = live ? params.partition.merged_row(params.heads.quotient(line)) : RowSlots{};
  const int64_t first_line = params.partials.line(slots.first + way, slots.member * problem.heads + head);
  const Parts parts{params.partials.totals + first_line,
                    reinterpret_cast<const float4*>(params.partials.values) + first_line * kLineVectors + first_vector,
                    int64_t{params.partials.slot_lines} * Shape::kWays,
                    (slots.count - way + Shape::kWays - 1) / Shape::kWays};
  auto* out = reinterpret_cast<uint2*>(problem.out.row(slots.row, head)) + first_vector;
  if (slots.count == 0) return ptx::pdl_wait();

  float sink = 0.0F;
  float4 sums[Shape::kWarpSlabs] = {};
  SoftmaxTotals all = parts.add_to<Shape::kInFlight>(sums, [&] { sink = head_sink(problem, head); });
  if constexpr (Shape::kWays > 1) merge_ways<Shape::kWays>(sums[0], all);
  if (way > 0) return;
  const float factor = output_factor(sink, all);
#pragma unroll
  for (int slab = 0; slab < Shape::kWarpSlabs; ++slab) {
    const float4& sum = sums[slab];
    out[slab * kWarpSize] = {ptx::pack_pair(problem.dtype, sum.x * factor, sum.y * factor),
                             ptx::pack_pair(problem.dtype, sum.z * factor, sum.w * factor)};
  }
  if (first_vector == 0) store_totals(problem, slots.row, head, all);
}

template <class Shape>
Status launch_merge(const Launch& launch, const Params& params) {
  const int warps = params.partition.merged_rows() * params.problem.heads * Shape::kLineTasks * Shape::kWays;
  return launch_kernel<merge_kernel<Shape>>(
      launch, {.blocks = ceil_div(warps, Shape::kWarps), .threads = Shape::kWarps * kWarpSize}, params);
}

}  // namespace

// The aim is one trip to memory, with little code and warps that all run at once.
Status merge_parts(const Launch& launch, const Params& params, int usual_parts) {
  if (usual_parts <= 2) return launch_merge<Shape<1, kSlabs, 2>>(launch, params);
  if (usual_parts <= 8 || params.problem.batch_invariant) return launch_merge<Shape<1, 1, 8>>(launch, params);
  if (usual_parts <= 32) return launch_merge<Shape<4, 1, 8>>(launch, params);
  return launch_merge<Shape<16, 1, 8>>(launch, params);
}

}  // namespace sparsemla::gpu::attention
