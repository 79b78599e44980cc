// The general attention kernel, for every format and generation. See docs/kernels/attention.md.
#pragma once

#include "backends/cuda/attention/general/pv_consumer.cuh"
#include "backends/cuda/attention/general/qk_consumer.cuh"
#include "backends/cuda/attention/general/stage_loader.cuh"
#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/attention/producer/producer.cuh"

namespace sparsemla::gpu::attention::general {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::Traits::ctas_per_sm(Config::kQRows))
    general_attention_kernel(const __grid_constant__ Params params) {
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

  // Each role does its own PDL wait, so that the producer can prefetch first.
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

template <class Config>
Status launch_general(const Launch& launch, int ctas, int shared_bytes, const Params& params) {
  return launch_kernel<general_attention_kernel<Config>>(
      launch, {ctas, Config::kThreads, shared_bytes, params.paired ? 2 : 1}, params);
}

template <class Config>
constexpr Variant describe() {
  using Traits = typename Config::Traits;
  return {.q_rows = Config::kQRows,
          .tile_keys = Config::kTileKeys,
          .ctas_per_sm = Traits::ctas_per_sm(Config::kQRows),
          .shared_limit = Traits::kSharedBytes,
          .uses_pdl = Traits::kPdl,
          .combines_in_cluster = Traits::kClusters,
          .halves_stages = Config::kHalvesStages,
          .thread_accs = Config::kQRows * Config::Row::kValueWidth / (Config::kPvWarps * kWarpSize),
          .fixed_bytes = sizeof(Storage<Config>),
          .second_term_bytes = Storage<Config>::kSecondTermBytes,
          .stage_bytes = Config::kStageBytes,
          .tile_microseconds = Traits::tile_microseconds(Config::kQRows),
          .launch = launch_general<Config>};
}

}  // namespace sparsemla::gpu::attention::general
