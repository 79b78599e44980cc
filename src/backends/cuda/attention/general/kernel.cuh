// The attention kernel: producers, QK consumers and PV consumers pass each tile along. See docs/kernels/attention.md.
#pragma once

#include "backends/cuda/attention/general/adder.cuh"
#include "backends/cuda/attention/general/scorer.cuh"
#include "backends/cuda/attention/general/stage_sender.cuh"
#include "backends/cuda/attention/producer/loader.cuh"
#include "backends/cuda/attention/variant.h"

namespace sparsemla::gpu::attention {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::Traits::ctas_per_sm(Config::kQRows))
    attention_kernel(const __grid_constant__ Params params) {
  using Traits = typename Config::Traits;
  auto& shared = shared_storage<Storage<Config>>();
  const bool paired = Traits::kClusters && params.paired;
  if (threadIdx.x == 0) {
    shared.init_barriers();
    if (paired) shared.open_mailboxes();
  }
  __syncthreads();
  if (paired) Cluster::current().announce_start();
  ptx::pdl_launch_dependents();

  // Each role waits for earlier kernels itself: the producers after their prefetches.
  const int role = thread_coord<Config>(params).role;
  if (role < kPvConsumers) {
    Traits::template set_registers<Role::kPvConsumer, Config>();
    PvConsumer<Config>(params, shared).run();
  } else if (role == kPvConsumers) {
    Traits::template set_registers<Role::kQkConsumer, Config>();
    QkConsumer<Config>(params, shared).run();
  } else {
    Traits::template set_registers<Role::kProducer, Config>();
    StageLoader<Config> loader(params, shared);
    loader.skip_queries();
    run_producer<Config>(params, loader);
  }
}

template <class Traits, int kLayoutIndex, int kQRows>
Variant make_variant() {
  using Shape = Config<Traits, kLayoutIndex, kQRows>;
  constexpr bool kQuantized = Shape::Row::kQuantizedChunks > 0;
  if constexpr (kQRows > Traits::most_q_rows(kQuantized)) {
    return {};
  } else {
    return {.q_rows = kQRows,
            .tile_keys = Shape::kTileKeys,
            .ctas_per_sm = Traits::ctas_per_sm(kQRows),
            .shared_limit = Traits::kSharedBytes,
            .uses_pdl = Traits::kPdl,
            .combines_in_cluster = Traits::kClusters,
            .halves_stages = Shape::kHalvesStages,
            .thread_accs = kQRows * kMlaHead.value_width / (Shape::kPvWarps * kWarpSize),
            .fixed_bytes = sizeof(Storage<Shape>),
            .second_term_bytes = Storage<Shape>::kSecondTermBytes,
            .stage_bytes = Shape::kStageBytes,
            .tile_microseconds = Traits::tile_microseconds(kQRows),
            .launch = [](const Launch& launch, int blocks, int shared_bytes, const Params& params) {
              return launch_kernel<attention_kernel<Shape>>(
                  launch, {blocks, Shape::kThreads, shared_bytes, params.paired ? 2 : 1}, params);
            }};
  }
}

template <class Traits, int kLayoutIndex>
Variants variants_from(int layout_index) {
  if constexpr (kLayoutIndex < kLayouts.count) {
    if (layout_index != kLayoutIndex) return variants_from<Traits, kLayoutIndex + kShards>(layout_index);
    return {make_variant<Traits, kLayoutIndex, 16>(), make_variant<Traits, kLayoutIndex, 32>(),
            make_variant<Traits, kLayoutIndex, 64>()};
  } else {
    return {};
  }
}

template <class Traits, int kShard>
Variants variants_in_shard(int layout_index) {
  return variants_from<Traits, kShard>(layout_index);
}

}  // namespace sparsemla::gpu::attention
