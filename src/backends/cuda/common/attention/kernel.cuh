// The attention kernel: loaders, scorers and summers, each a tile ahead of the next. See docs/kernels/attention.md.
#pragma once

#include "backends/cuda/common/attention/loader.cuh"
#include "backends/cuda/common/attention/scorer.cuh"
#include "backends/cuda/common/attention/summer.cuh"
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
  wait_for_earlier_kernels();

  const int warp = uniform_warp_index();
  const auto seat_from = [&](int first_warp) { return take_seat<Config>(params, warp - first_warp); };
  if (warp < Config::kSummerWarps) {
    Arch::template take_registers<Config::kLines, Role::kSummer>();
    Summer<Config>(params, shared, seat_from(0)).run();
  } else if (warp < Config::kSummerWarps + Config::kScorerWarps) {
    Arch::template take_registers<Config::kLines, Role::kScorer>();
    Scorer<Config>(params, shared, seat_from(Config::kSummerWarps)).run();
  } else {
    Arch::template take_registers<Config::kLines, Role::kLoader>();
    Loader<Config, Storage<Config>>(params, shared, seat_from(Config::kSummerWarps + Config::kScorerWarps)).run();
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
