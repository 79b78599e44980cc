// Predicated steps of a loop that splits floats at a bound. From C++, nvcc 13.0 makes twice as many instructions.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/shared_memory.cuh"

namespace sparsemla::gpu::ptx {

// Counts a value that reaches the bound, and adds the `term` of any other to `sum`.
__device__ __forceinline__ void count_or_add(float value, float bound, uint32_t& count, float term, float& sum) {
  asm("{ .reg .pred p; setp.ge.f32 p, %2, %3; @p add.u32 %0, %0, 1; @!p add.f32 %1, %1, %4; }"
      : "+r"(count), "+f"(sum)
      : "f"(value), "f"(bound), "f"(term));
}

// If the value reaches the bound, stores it and a 16-bit tag, and moves both addresses on by kStride bytes.
template <int kStride>
__device__ __forceinline__ void append_if_reaches(float value, float bound, uint32_t tag, SharedAddress& value_at,
                                                  SharedAddress& tag_at) {
  asm volatile(
      "{ .reg .pred p; setp.ge.f32 p, %2, %3; @p st.shared.f32 [%0], %2; @p st.shared.u16 [%1], %4; "
      "@p add.u32 %0, %0, %5; @p add.u32 %1, %1, %5; }"
      : "+r"(value_at), "+r"(tag_at)
      : "f"(value), "f"(bound), "r"(tag), "n"(kStride)
      : "memory");
}

__device__ __forceinline__ void red_min_if(bool wanted, SharedAddress minimum, uint32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.shared.min.u32 [%1], %2; }"
               :
               : "r"(uint32_t{wanted}), "r"(minimum), "r"(value)
               : "memory");
}

}  // namespace sparsemla::gpu::ptx
