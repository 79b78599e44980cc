// Attention for many heads over 16-bit keys. The lines are the products' rows, so the tensor cores read the keys in
// shared memory directly. See docs/kernels/attention.md.
#include "backends/cuda/common/attention/loader.cuh"
#include "backends/cuda/common/attention/stage_sender.cuh"
#include "backends/cuda/sm90/attention/variants.h"
#include "backends/cuda/sm90/attention/wide/follower.cuh"
#include "backends/cuda/sm90/attention/wide/leader.cuh"

namespace sparsemla::sm90 {
namespace wide {
namespace {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1) wide_attention_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_storage<WideStorage<Config>>();
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();
  let_next_kernel_start();

  const Seat seat = take_seat<Config>(params);
  if (seat.squad == 0) {
    grow_registers<232>();
    wait_unless_rehearsing(seat);
    Leader<Config>(params, shared, seat).run();
  } else if (seat.squad == 1) {
    grow_registers<192>();
    wait_unless_rehearsing(seat);
    Follower<Config>(params, shared, seat).run();
  } else {
    shrink_registers<80>();
    Loader<Config, StageSender<Config, WideStorage<Config>>>(params, {params, shared}).run();
  }
}

template <int kLayoutIndex = 0>
Variant find_variant(int layout_index) {
  if constexpr (kLayoutIndex == kLayouts.count) {
    return {};
  } else {
    using Config = Shape<kLayoutIndex>;
    if constexpr (Config::Row::kQuantizedChunks == 0) {
      if (layout_index == kLayoutIndex) {
        return {.lines = Config::kLines,
                .tile_keys = Config::kTileKeys,
                .resident_blocks = 1,
                .shared_limit = AttentionArch::kSharedBytes,
                .converts_queries = false,
                .starts_early = true,
                .fixed_bytes = sizeof(WideStorage<Config>),
                .stage_bytes = Config::kStageBytes,
                .tile_microseconds = 1.9F,
                .launch = [](const Launch& launch, int blocks, int shared_bytes, const Params& params) {
                  return launch_kernel<wide_attention_kernel<Config>>(launch, {blocks, Config::kThreads, shared_bytes},
                                                                      params);
                }};
      }
    }
    return find_variant<kLayoutIndex + 1>(layout_index);
  }
}

}  // namespace
}  // namespace wide

gpu::attention::Variant wide_attention_variant(int layout_index) { return wide::find_variant(layout_index); }

}  // namespace sparsemla::sm90
