#pragma once

#include <cuda.h>

#include "formats/cache_view.h"

namespace sparsemla::gpu::sm90::scores {

// Describes the keys as [pages, page size, 128] with one tile as the box. False if TMA cannot load this
// cache a tile at a time.
bool map_key_tiles(const CacheView& cache, CUtensorMap& map);

}  // namespace sparsemla::gpu::sm90::scores
