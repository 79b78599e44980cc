// The attention kernel: loaders, scorers and adders pass each tile along. See docs/kernels/attention.md.
#pragma once

#include "backends/cuda/attention/general/adder.cuh"
#include "backends/cuda/attention/general/scorer.cuh"
#include "backends/cuda/attention/general/stage_sender.cuh"
#include "backends/cuda/attention/producer/loader.cuh"
#include "backends/cuda/attention/variant.h"

namespace sparsemla::gpu::attention {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::Arch::resident_blocks(Config::kLines))
    attention_kernel(const __grid_constant__ Params params) {
  using Arch = typename Config::Arch;
  auto& shared = shared_storage<Storage<Config>>();
  const bool paired = Arch::kClusters && params.paired;
  if (threadIdx.x == 0) {
    shared.init_barriers();
    if (paired) shared.open_mailboxes();
  }
  __syncthreads();
  if (paired) Cluster::current().announce_start();
  ptx::pdl_launch_dependents();

  // Each role waits for earlier kernels itself: the loaders after their prefetches.
  const int squad = take_seat<Config>(params).squad;
  if (squad < kAdderSquads) {
    Arch::template take_registers<Role::kAdder, Config>();
    Adder<Config>(params, shared).run();
  } else if (squad == kAdderSquads) {
    Arch::template take_registers<Role::kScorer, Config>();
    Scorer<Config>(params, shared).run();
  } else {
    Arch::template take_registers<Role::kLoader, Config>();
    StageSender<Config> sender(params, shared);
    sender.skip_queries();
    load_keys<Config>(params, sender);
  }
}

template <class Arch, int kLayoutIndex, int kLines>
Variant make_variant() {
  using Shape = Config<Arch, kLayoutIndex, kLines>;
  constexpr bool kQuantized = Shape::Row::kQuantizedChunks > 0;
  if constexpr (kLines > Arch::most_lines(kQuantized)) {
    return {};
  } else {
    return {.lines = kLines,
            .tile_keys = Shape::kTileKeys,
            .resident_blocks = Arch::resident_blocks(kLines),
            .shared_limit = Arch::kSharedBytes,
            .starts_early = Arch::kStartsEarly,
            .pairs_parts = Arch::kClusters,
            .halves_stages = Shape::kHalvesStages,
            .thread_sums = kLines * kMlaHead.value_width / (Shape::kAdderWarps * kWarpSize),
            .fixed_bytes = sizeof(Storage<Shape>),
            .second_term_bytes = Storage<Shape>::kSecondTermBytes,
            .stage_bytes = Shape::kStageBytes,
            .tile_microseconds = Arch::tile_microseconds(kLines),
            .launch = [](const Launch& launch, int blocks, int shared_bytes, const Params& params) {
              return launch_kernel<attention_kernel<Shape>>(
                  launch, {blocks, Shape::kThreads, shared_bytes, params.paired ? 2 : 1}, params);
            }};
  }
}

template <class Arch, int kLayoutIndex>
Variants variants_from(int layout_index) {
  if constexpr (kLayoutIndex < kLayouts.count) {
    if (layout_index != kLayoutIndex) return variants_from<Arch, kLayoutIndex + kShards>(layout_index);
    return {make_variant<Arch, kLayoutIndex, 16>(), make_variant<Arch, kLayoutIndex, 32>(),
            make_variant<Arch, kLayoutIndex, 64>()};
  } else {
    return {};
  }
}

template <class Arch, int kShard>
Variants variants_in_shard(int layout_index) {
  return variants_from<Arch, kShard>(layout_index);
}

}  // namespace sparsemla::gpu::attention
