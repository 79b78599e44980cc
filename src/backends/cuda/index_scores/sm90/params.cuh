// The host's part of a kernel that scores on Hopper.
#pragma once

#include <bit>
#include <cstdint>
#include <numeric>
#include <type_traits>

#include "backends/cuda/index_scores/sm90/scheduler.cuh"
#include "backends/cuda/index_scores/sm90/storage.cuh"
#include "backends/cuda/runtime/tensor_map.h"

namespace sparsemla::gpu::index_scores::sm90 {

// Describes the keys as [pages, page size, 128] for TMA, if it can load them. A box is a tile, or as much of one as
// always lies in one page.
inline void map_keys(const CacheView& cache, Params& params) {
  constexpr int kLeastBoxKeys = 16;
  const int box_keys = std::gcd(cache.page_size.value(), kScoreTile);
  const bool scales_aligned = ((reinterpret_cast<uintptr_t>(cache.scales) | cache.scale_page_stride) & 15) == 0;
  params.box_shift = std::countr_zero(static_cast<unsigned>(kScoreTile / box_keys));
  params.uses_tma = cache.layout.width() == kScoreRowBytes && box_keys >= kLeastBoxKeys && scales_aligned &&
                    cache.scale_row_stride == sizeof(float) &&
                    map_cache_rows(cache, kScoreRowBytes, box_keys, params.key_map);
}

// The unit is one MMA column of one tile. The values are estimates, and only steer the balance.
inline ScoreCosts costs_for(const ScoringView& scoring, int padded_heads) {
  constexpr int kLoadCost = 128;  // Loading a tile takes about as long as scoring it for this many columns.
  // Uneven shares only pay where the MMAs are so narrow that a CTA can go faster than its part of the DRAM bandwidth.
  const bool has_slack = int64_t{scoring.rows} * padded_heads <= int64_t{scoring.batch.requests} * (kLoadCost / 2);
  return {.row = padded_heads,
          .load = kLoadCost,
          .query_switch = 4 * kLoadCost,
          .head_start = has_slack ? 8 * kLoadCost : 0};
}

template <class Config, int kHeads>
Params params_for(const ScoreJob& job, const ScoreCosts& costs) {
  constexpr int kItemRows = Config::kConsumers * Config::kColumns / kHeads;
  const ScoreSchedule schedule(job.chunk.target.rows, kItemRows, costs);
  Params params{
      .key_map = {}, .job = job, .schedule = schedule.without_short_rows(job.scoring, job.chunk.space.most_unscored)};
  params.table_prefetch = table_prefetch_for(job.scoring);
  map_keys(job.scoring.cache, params);
  return params;
}

// Calls `launch` with the heads, padded to a power of two, as a std::integral_constant.
template <class LaunchPadded>
Status with_padded_heads(int32_t heads, const LaunchPadded& launch) {
  if (heads <= kMinHeads) return launch(std::integral_constant<int, kMinHeads>());
  if (heads <= 32) return launch(std::integral_constant<int, 32>());
  if (heads <= 64) return launch(std::integral_constant<int, 64>());
  return launch(std::integral_constant<int, 128>());
}

}  // namespace sparsemla::gpu::index_scores::sm90
