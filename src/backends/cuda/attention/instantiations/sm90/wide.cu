// Attention for many heads over 16-bit keys. The lines are the products' rows, so the tensor cores read the keys in
// shared memory directly. See docs/kernels/attention.md.
#include "backends/cuda/attention/producer/loader.cuh"
#include "backends/cuda/attention/variants_sm90.h"
#include "backends/cuda/attention/wide/follower.cuh"
#include "backends/cuda/attention/wide/leader.cuh"
#include "backends/cuda/attention/wide/part_sender.cuh"
#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/ptx/registers.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/runtime/tensor_map.h"

namespace sparsemla::gpu::sm90 {
namespace wide {
namespace {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    wide_attention_kernel(const __grid_constant__ Params params, const __grid_constant__ KeyRuns runs) {
  auto& shared = shared_storage<WideStorage<Config>>();
  if (threadIdx.x == 0) {
    shared.init_barriers(runs);
    if (runs.mapped) ptx::prefetch_tensor_map(runs.map);
  }
  Cluster::current().sync();
  ptx::pdl_launch_dependents();

  const Seat seat = take_seat<Config>(params);
  if (seat.squad == 0) {
    ptx::setmaxnreg_inc<240>();
    wait_unless_rehearsing(seat);
    Leader<Config>(params, runs, shared, seat).run();
  } else if (seat.squad == 1) {
    ptx::setmaxnreg_inc<176>();
    wait_unless_rehearsing(seat);
    Follower<Config>(params, runs, shared, seat).run();
  } else {
    ptx::setmaxnreg_dec<88>();
    load_keys<Config>(params, PartSender<Config>(params, runs, shared));
  }
  // The other block may still be freeing stages here.
  if (runs.paired) Cluster::current().sync();
}

template <class Config>
Status launch_wide(const Launch& launch, int blocks, int shared_bytes, const Params& params) {
  const KeysView& keys = params.problem.keys;
  KeyRuns runs;
  runs.mapped = !keys.sparse && keys.cache.page_size.value() >= kWarpKeys &&
                map_cache_rows(keys.cache, Config::Row::kCopiedBytes, kWarpKeys, runs.map);
  runs.paired = runs.mapped && params.team_blocks.value() % 2 == 0 && params.rehearsing_blocks == 0;
  return launch_kernel<wide_attention_kernel<Config>>(
      launch, {blocks, Config::kThreads, shared_bytes, runs.paired ? 2 : 1}, params, runs);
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
                .thread_sums = Config::kLines * kMlaHead.value_width / kCarryThreads,
                .fixed_bytes = sizeof(WideStorage<Config>),
                .stage_bytes = Config::kStageBytes,
                .tile_microseconds = 1.7F,
                .launch = launch_wide<Config>};
      }
    }
    return find_variant<kLayoutIndex + 1>(layout_index);
  }
}

}  // namespace
}  // namespace wide

gpu::attention::Variant wide_attention_variant(int layout_index) { return wide::find_variant(layout_index); }

}  // namespace sparsemla::gpu::sm90
