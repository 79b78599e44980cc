// The attention kernel: loaders, and two squads that compute. See docs/kernels/attention.md.
#pragma once

#include "backends/cuda/common/attention/loader.cuh"
#include "backends/cuda/common/attention/squad.cuh"
#include "backends/cuda/common/attention/stage_sender.cuh"
#include "backends/cuda/common/attention/variant.h"

namespace sparsemla::gpu::attention {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::Arch::resident_blocks(Config::kLines))
    attention_kernel(const __grid_constant__ Params params) {
  using Arch = typename Config::Arch;
  auto& shared = shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();
  let_next_kernel_start();

  // Each role waits for earlier kernels itself, after its prefetches.
  if (take_seat<Config>(params).squad < kSquads) {
    Arch::template take_registers<Role::kSquad>();
    Squad<Config>(params, shared).run();
  } else {
    Arch::template take_registers<Role::kLoader>();
    Loader<Config, StageSender<Config>>(params, {params, shared}).run();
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
            .fixed_bytes = sizeof(Storage<Shape>),
            .second_term_bytes = Storage<Shape>::kSecondTermBytes,
            .stage_bytes = Shape::kStageBytes,
            .tile_microseconds = Arch::tile_microseconds(kLines),
            .launch = [](const Launch& launch, int blocks, int shared_bytes, const Params& params) {
              return launch_kernel<attention_kernel<Shape>>(launch, {blocks, Shape::kThreads, shared_bytes}, params);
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
