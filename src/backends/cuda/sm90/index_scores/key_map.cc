#include "backends/cuda/sm90/index_scores/key_map.h"

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <cstdint>

#include "backends/cuda/common/scoring/rows.h"
#include "backends/cuda/common/scoring/schedule.h"

namespace sparsemla::sm90::scores {
namespace {

// Looked up at run time, so that the library loads without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  constexpr unsigned kFirstVersion = 12000;
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kFirstVersion, cudaEnableDefault, nullptr);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

bool has_whole_tiles(const CacheView& cache) {
  const bool scales_aligned = ((reinterpret_cast<uintptr_t>(cache.scales) | cache.scale_page_stride) & 15) == 0;
  return cache.layout.width() == gpu::kScoreRowBytes && cache.page_size.value() % gpu::kScoreTile == 0 &&
         cache.rows_aligned() && cache.row_stride > 0 && cache.page_stride > 0 && scales_aligned &&
         cache.scale_row_stride == sizeof(float);
}

}  // namespace

bool map_key_tiles(const CacheView& cache, CUtensorMap& map) {
  static const auto encode = find_encoder();
  if (encode == nullptr || !has_whole_tiles(cache)) return false;
  const cuuint64_t sizes[] = {gpu::kScoreRowBytes, static_cast<cuuint64_t>(cache.page_size.value()),
                              static_cast<cuuint64_t>(cache.pages)};
  const cuuint64_t strides[] = {static_cast<cuuint64_t>(cache.row_stride), static_cast<cuuint64_t>(cache.page_stride)};
  const cuuint32_t box[] = {gpu::kScoreRowBytes, gpu::kScoreTile, 1};
  const cuuint32_t steps[] = {1, 1, 1};
  return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, cache.data, sizes, strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace sparsemla::sm90::scores
