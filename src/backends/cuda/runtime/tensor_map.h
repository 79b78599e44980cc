#pragma once

#include <cuda.h>

#include "formats/cache_view.h"

namespace sparsemla::gpu {

// Describes the first `row_bytes` of a cache's rows to TMA, with the axes byte, row and page. A box is 128
// bytes of `box_rows` rows, and lands swizzled. False if TMA cannot read this cache.
bool map_cache_rows(const CacheView& cache, int row_bytes, int box_rows, CUtensorMap& map);

}  // namespace sparsemla::gpu
