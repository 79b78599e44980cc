#include "backends/cuda/index_scores/sm90/key_map.h"

#include <cstdint>

#include "backends/cuda/index_scores/rows.h"
#include "backends/cuda/index_scores/schedule.h"
#include "backends/cuda/runtime/tensor_map.h"

namespace sparsemla::gpu::sm90::scores {
namespace {

bool has_whole_tiles(const CacheView& cache) {
  const bool scales_aligned = ((reinterpret_cast<uintptr_t>(cache.scales) | cache.scale_page_stride) & 15) == 0;
  return cache.layout.width() == gpu::kScoreRowBytes && cache.page_size.value() % gpu::kScoreTile == 0 &&
         scales_aligned && cache.scale_row_stride == sizeof(float);
}

}  // namespace

bool map_key_tiles(const CacheView& cache, CUtensorMap& map) {
  return has_whole_tiles(cache) && map_cache_rows(cache, gpu::kScoreRowBytes, gpu::kScoreTile, map);
}

}  // namespace sparsemla::gpu::sm90::scores
