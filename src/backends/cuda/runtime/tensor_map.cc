#include "backends/cuda/runtime/tensor_map.h"

#include <cudaTypedefs.h>

#include "backends/cuda/runtime/driver.h"

namespace sparsemla::gpu {

bool map_cache_rows(const CacheView& cache, int row_bytes, int box_rows, CUtensorMap& map) {
  static const auto encode = gpu::find_in_driver<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  if (encode == nullptr || !cache.rows_aligned() || cache.row_stride <= 0 || cache.page_stride <= 0) return false;
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(row_bytes), static_cast<cuuint64_t>(cache.page_size.value()),
                              static_cast<cuuint64_t>(cache.pages)};
  const cuuint64_t strides[] = {static_cast<cuuint64_t>(cache.row_stride), static_cast<cuuint64_t>(cache.page_stride)};
  const cuuint32_t box[] = {128, static_cast<cuuint32_t>(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, cache.data, sizes, strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace sparsemla::gpu
