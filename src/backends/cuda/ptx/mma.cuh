// Warp-level MMA and its loads. A fragment is made of 8 x 8 blocks of 16-bit values. Of each, lane l holds row l / 4,
// columns 2 (l % 4) and the next.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/shared_memory.cuh"
#include "sparsemla/tensor.h"

namespace sparsemla::gpu::ptx {

// Four blocks. Lanes 8 * b to 8 * b + 7 give the addresses of block b's 16-byte rows.
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&blocks)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void ldmatrix_x4_trans(uint32_t (&blocks)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
               : "r"(row)
               : "memory");
}

// From Hopper on.
__device__ __forceinline__ void stmatrix_x4_trans(SharedAddress row, const uint32_t (&blocks)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(blocks[0]),
               "r"(blocks[1]), "r"(blocks[2]), "r"(blocks[3])
               : "memory");
}

__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t block) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(block));
  return block;
}

// acc[16 x 8] += a[16 x 16] * b[16 x 8], for bf16 or fp16. `a` is the blocks top left, bottom left, top right and
// bottom right; `acc` points to four floats, two of the upper block and two of the lower.
template <DType kType>
__device__ __forceinline__ void mma_m16n8k16(float* acc, const uint32_t (&a)[4], uint32_t b_top, uint32_t b_bottom) {
#define SPARSEMLA_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_top), "r"(b_bottom))
  if constexpr (kType == DType::kBFloat16) {
    SPARSEMLA_MMA("bf16");
  } else {
    SPARSEMLA_MMA("f16");
  }
#undef SPARSEMLA_MMA
}

}  // namespace sparsemla::gpu::ptx
