// Attention for many heads over 16-bit keys. The Q rows are the MMAs' rows, so the tensor cores read the keys in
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
  auto& shared = shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) {
    shared.init_barriers(runs);
    if (runs.mapped) ptx::prefetch_tensor_map(runs.map);
  }
  Cluster::current().sync();
  ptx::pdl_launch_dependents();

  const ThreadCoord coord = thread_coord<Config>(params);
  if (coord.role == 0) {
    ptx::setmaxnreg_inc<240>();
    pdl_wait_unless_warming_up(coord);
    QkPvConsumer<Config>(params, runs, shared, coord).run();
  } else if (coord.role == 1) {
    ptx::setmaxnreg_inc<176>();
    pdl_wait_unless_warming_up(coord);
    PvConsumer<Config>(params, runs, shared, coord).run();
  } else {
    ptx::setmaxnreg_dec<88>();
    run_producer<Config>(params, SliceLoader<Config>(params, runs, shared));
  }
  // The other CTA may still be freeing stages here.
  if (runs.paired) Cluster::current().sync();
}

template <class Config>
Status launch_wide(const Launch& launch, int blocks, int shared_bytes, const Params& params) {
  const KeysView& keys = params.problem.keys;
  KeyRuns runs;
  runs.mapped = !keys.sparse && keys.cache.page_size.value() >= kWarpKeys &&
                map_cache_rows(keys.cache, Config::Row::kCopiedBytes, kWarpKeys, runs.map);
  runs.paired = runs.mapped && params.group_ctas.value() % 2 == 0 && params.warm_up_ctas == 0;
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
        return {.q_rows = Config::kQRows,
                .tile_keys = Config::kTileKeys,
                .ctas_per_sm = 1,
                .shared_limit = AttentionTraits::kSharedBytes,
                .converts_queries = false,
                .uses_pdl = true,
                .thread_accs = Config::kQRows * kMlaHead.value_width / kAccThreads,
                .fixed_bytes = sizeof(Storage<Config>),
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
