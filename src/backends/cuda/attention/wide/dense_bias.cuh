// One bias table over a tile of consecutive keys. A thread's biases then lie at fixed distances from two addresses, so
// all of its loads can be in flight at once.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/masking.cuh"

namespace sparsemla::gpu::attention::wide {

template <DType kType>
__device__ __forceinline__ float load_bias(const std::byte* biases, int index) {
  if constexpr (kType == DType::kFloat32) {
    return __ldca(reinterpret_cast<const float*>(biases) + index);
  } else {
    return ptx::unpack_pair<kType>(__ldca(reinterpret_cast<const uint16_t*>(biases) + index)).x;
  }
}

// `sides` has the address of the first bias for each of the thread's two Q rows.
template <DType kType, int kCount>
__device__ __forceinline__ void add_biases_at(float (&logits)[kCount], const std::byte* const (&sides)[2]) {
  float biases[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) biases[i] = load_bias<kType>(sides[i / 2 % 2], i / 4 * 8 + i % 2);
#pragma unroll
  for (int i = 0; i < kCount; ++i) logits[i] = with_bias(logits[i], biases[i]);
}

// The table must hold the whole tile. `q_row` is the upper of the thread's two.
template <int kCount>
__device__ __forceinline__ void add_dense_bias(float (&logits)[kCount], const Params& params, const WorkItem& item,
                                               const ThreadCoord& coord, int q_row, int32_t first_key) {
  constexpr int kTileKeys = 2 * kCount;
  const masks::BiasTable& table = params.problem.mask.biases[0];
  const std::byte* sides[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const std::byte* row = table.values.row(item.first_row + member_of(params, item, q_row + 8 * side),
                                            params.heads.remainder(q_row + 8 * side));
    sides[side] = row + int64_t{first_key + coord.column()} * bias_bytes(table);
    // The producer fetches only the first head's.
    const int64_t later_key = int64_t{first_key} + 2 * kTileKeys + coord.column() * (kTileKeys / 8);
    if (table.values.strides[1] != 0 && later_key < table.columns)
      ptx::prefetch_l2(row + later_key * bias_bytes(table));
  }
  if (table.values.dtype == DType::kFloat32) {
    add_biases_at<DType::kFloat32>(logits, sides);
  } else if (table.values.dtype == DType::kBFloat16) {
    add_biases_at<DType::kBFloat16>(logits, sides);
  } else {
    add_biases_at<DType::kFloat16>(logits, sides);
  }
}

}  // namespace sparsemla::gpu::attention::wide
