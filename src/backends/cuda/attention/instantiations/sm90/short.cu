// Attention for so few tokens that a block has at most four tiles, and all that counts is how soon it is done. See
// docs/kernels/attention.md.
#include "backends/cuda/attention/general/query_conversion.cuh"
#include "backends/cuda/attention/low_latency/fetcher.cuh"
#include "backends/cuda/attention/low_latency/tile_steps.cuh"
#include "backends/cuda/ptx/memory.cuh"

namespace sparsemla::gpu::sm90::short_parts {
namespace {

// This leaves room on the SM for a block of the merge to start early.
constexpr int kRegisters = 96;

template <class Shape>
__device__ __forceinline__ void stage_queries(const Params& params, ShortStorage<Shape>& shared, Seat seat) {
  constexpr int kStagingWarps = kWarps - kFetchingWarps;
  constexpr int kWarpLines = Shape::kLines / kStagingWarps;
  seat.warp -= kFetchingWarps;
  const AttentionProblem& problem = params.problem;
  prefetch_request(params, own_row(), (own_part() * kStagingWarps + seat.warp) * kWarpSize + seat.lane);
  const int32_t lane_head = seat.first_line + seat.warp * kWarpLines + seat.lane / 8;
  if (seat.lane / 8 < kWarpLines && lane_head < problem.heads) {
    ptx::prefetch_l2(problem.q_latent.row(own_row(), lane_head) + seat.lane % 8 * kChunkChannels);
    if (Shape::kHasRope && seat.lane % 8 == 0) ptx::prefetch_l2(problem.q_rope.row(own_row(), lane_head));
  }
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  convert_queries<Shape, kWarpLines>(params, shared, seat.warp * kWarpLines, seat.lane, [&](int line) {
    const int32_t head = seat.first_line + line;
    if (head >= problem.heads) return QueryShare<Shape>();
    return QueryShare<Shape>::read(problem.q_latent.row(own_row(), head), problem.q_rope.row(own_row(), head),
                                   seat.lane);
  });
}

template <class Shape>
__device__ __forceinline__ void attend(const Params& params, ShortStorage<Shape>& shared, const Seat& seat,
                                       int32_t part_keys) {
  TileSteps<Shape> steps(params, shared, seat);
#pragma unroll 1
  for (int tile = 0; tile * kTileKeys < part_keys; ++tile) {
    shared.full[tile].wait(0);
    steps.add_tile(shared.stage(tile), min(part_keys - tile * kTileKeys, kTileKeys), [&](float(&logits)[2]) {
      const uint32_t seen = shared.seen[tile][2 * seat.lane / kFetchedKeys] >> (2 * seat.lane % kFetchedKeys);
      if ((seen & 1) == 0) logits[0] = -kInfinity;
      if ((seen & 2) == 0) logits[1] = -kInfinity;
      if (shared.overruns) logits[0] = kNaN;
    });
  }
  const int32_t slot = own_row() * params.partition.row_slots + own_part();
  __builtin_assume(slot >= 0);
  steps.store({.first_row = own_row(), .tokens = 1, .slot = slot});
}

template <class Shape>
__global__ void __maxnreg__(kRegisters)
    short_attention_kernel(const __grid_constant__ Params params, int32_t part_keys) {
  auto& shared = shared_storage<ShortStorage<Shape>>();
  // The shuffle tells the compiler that a warp stays together.
  const Seat seat{.lane = lane_index(),
                  .warp = __shfl_sync(kAllLanes, warp_index(), 0),
                  .first_line = static_cast<int>(blockIdx.y) * Shape::kLines};
  __builtin_assume(seat.warp >= 0 && seat.warp < kWarps);
  if (seat.warp < kMostTiles && seat.lane == 0) shared.full[seat.warp].init(kTileKeys);
  __syncthreads();
  if (seat.warp < kFetchingWarps) {
    Fetcher<Shape>(shared, seat, part_keys).run(params);
  } else {
    stage_queries(params, shared, seat);
  }
  __syncthreads();
  attend(params, shared, seat, part_keys);
}

template <class Shape>
Status launch_shape(const Launch& launch, const Params& params, const Plan& plan) {
  const Grid grid{dim3(plan.parts, ceil_div(params.problem.heads, Shape::kLines), params.problem.rows), kThreads,
                  static_cast<int>(sizeof(ShortStorage<Shape>)) + plan.part_keys * Shape::Row::kStride};
  return launch_kernel<short_attention_kernel<Shape>>(launch, grid, params, plan.part_keys);
}

template <int kLayoutIndex = 0>
Status launch_layout(const Launch& launch, const Params& params, const Plan& plan) {
  if constexpr (kLayoutIndex == kLayouts.count) {
    return {};
  } else {
    if constexpr (has_kernel(kLayouts.items[kLayoutIndex])) {
      if (params.problem.keys.cache.layout == RowShape<kLayoutIndex>::kLayout) {
        return plan.lines == kFewestLines ? launch_shape<Config<Arch, kLayoutIndex, kFewestLines>>(launch, params, plan)
                                          : launch_shape<Config<Arch, kLayoutIndex, kMostLines>>(launch, params, plan);
      }
    }
    return launch_layout<kLayoutIndex + 1>(launch, params, plan);
  }
}

}  // namespace

Status launch_parts(const Launch& launch, const Params& params, const Plan& plan) {
  return launch_layout(launch, params, plan);
}

}  // namespace sparsemla::gpu::sm90::short_parts
