// Attention for so few tokens that a CTA has at most four tiles, and all that counts is how soon it is done. See
// docs/kernels/attention.md.
#include "backends/cuda/attention/general/query_conversion.cuh"
#include "backends/cuda/attention/low_latency/fetcher.cuh"
#include "backends/cuda/attention/low_latency/tile_steps.cuh"
#include "backends/cuda/ptx/memory.cuh"

namespace sparsemla::gpu::sm90::low_latency {
namespace {

// This leaves room on the SM for a CTA of the combine to start early.
constexpr int kRegisters = 96;

template <class Shape>
__device__ __forceinline__ void stage_queries(const Params& params, Storage<Shape>& shared, ThreadCoord coord) {
  constexpr int kStagingWarps = kWarps - kProducerWarps;
  constexpr int kWarpQRows = Shape::kQRows / kStagingWarps;
  coord.warp -= kProducerWarps;
  const AttentionProblem& problem = params.problem;
  prefetch_request(params, own_row(), (own_split() * kStagingWarps + coord.warp) * kWarpSize + coord.lane);
  const int32_t lane_head = coord.first_q_row + coord.warp * kWarpQRows + coord.lane / 8;
  if (coord.lane / 8 < kWarpQRows && lane_head < problem.heads) {
    ptx::prefetch_l2(problem.q_latent.row(own_row(), lane_head) + coord.lane % 8 * kChunkChannels);
    if (Shape::kHasRope && coord.lane % 8 == 0) ptx::prefetch_l2(problem.q_rope.row(own_row(), lane_head));
  }
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  convert_queries<Shape, kWarpQRows>(params, shared, coord.warp * kWarpQRows, coord.lane, [&](int q_row) {
    const int32_t head = coord.first_q_row + q_row;
    if (head >= problem.heads) return QueryFragment<Shape>();
    return QueryFragment<Shape>::read(problem.q_latent.row(own_row(), head), problem.q_rope.row(own_row(), head),
                                      coord.lane);
  });
}

template <class Shape>
__device__ __forceinline__ void attend(const Params& params, Storage<Shape>& shared, const ThreadCoord& coord,
                                       int32_t split_keys) {
  Mainloop<Shape> steps(params, shared, coord);
#pragma unroll 1
  for (int tile = 0; tile * kTileKeys < split_keys; ++tile) {
    shared.full[tile].wait(0);
    steps.add_tile(shared.stage(tile), min(split_keys - tile * kTileKeys, kTileKeys), [&](float(&logits)[2]) {
      const uint32_t seen = shared.seen[tile][2 * coord.lane / kProducerKeys] >> (2 * coord.lane % kProducerKeys);
      if ((seen & 1) == 0) logits[0] = -kInfinity;
      if ((seen & 2) == 0) logits[1] = -kInfinity;
      if (shared.overruns) logits[0] = kNaN;
    });
  }
  const int32_t partial = own_row() * params.partition.row_partials + own_split();
  __builtin_assume(partial >= 0);
  steps.store({.first_row = own_row(), .tokens = 1, .partial = partial});
}

template <class Shape>
__global__ void __maxnreg__(kRegisters)
    low_latency_attention_kernel(const __grid_constant__ Params params, int32_t split_keys) {
  auto& shared = shared_storage<Storage<Shape>>();
  // The shuffle tells the compiler that a warp stays together.
  const ThreadCoord coord{.lane = lane_index(),
                          .warp = __shfl_sync(kAllLanes, warp_index(), 0),
                          .first_q_row = static_cast<int>(blockIdx.y) * Shape::kQRows};
  __builtin_assume(coord.warp >= 0 && coord.warp < kWarps);
  if (coord.warp < kMostTiles && coord.lane == 0) shared.full[coord.warp].init(kTileKeys);
  __syncthreads();
  if (coord.warp < kProducerWarps) {
    Producer<Shape>(shared, coord, split_keys).run(params);
  } else {
    stage_queries(params, shared, coord);
  }
  __syncthreads();
  attend(params, shared, coord, split_keys);
}

template <class Shape>
Status launch_shape(const Launch& launch, const Params& params, const Plan& plan) {
  const Grid grid{dim3(plan.splits, ceil_div(params.problem.heads, Shape::kQRows), params.problem.rows), kThreads,
                  static_cast<int>(sizeof(Storage<Shape>)) + plan.split_keys * Shape::Row::kStride};
  return launch_kernel<low_latency_attention_kernel<Shape>>(launch, grid, params, plan.split_keys);
}

template <int kLayoutIndex = 0>
Status launch_layout(const Launch& launch, const Params& params, const Plan& plan) {
  if constexpr (kLayoutIndex == kLayouts.count) {
    return {};
  } else {
    if constexpr (has_kernel(kLayouts.items[kLayoutIndex])) {
      if (params.problem.keys.cache.layout == RowShape<kLayoutIndex>::kLayout) {
        return plan.q_rows == kFewestQRows
                   ? launch_shape<Config<Traits, kLayoutIndex, kFewestQRows>>(launch, params, plan)
                   : launch_shape<Config<Traits, kLayoutIndex, kMostQRows>>(launch, params, plan);
      }
    }
    return launch_layout<kLayoutIndex + 1>(launch, params, plan);
  }
}

}  // namespace

Status launch_splits(const Launch& launch, const Params& params, const Plan& plan) {
  return launch_layout(launch, params, plan);
}

}  // namespace sparsemla::gpu::sm90::low_latency
