// The register budget, and ways to keep the compiler from moving or repeating work.
#pragma once

#include <cstdint>

namespace sparsemla::gpu::ptx {

// A whole warpgroup gives up registers, or waits to take those that others gave up.
template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Keeps the compiler from moving uses of an accumulator across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void pin_registers(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// Hides where a value came from, so that it stays in a register and nothing derived from it is hoisted past here.
template <class T>
__device__ __forceinline__ void make_opaque(T& value) {
  if constexpr (sizeof(T) == sizeof(uint32_t)) {
    asm volatile("" : "+r"(value));
  } else {
    asm volatile("" : "+l"(value));
  }
}

// threadIdx.x, read anew. What is derived from it is computed here instead of being held from the kernel's start.
__device__ __forceinline__ uint32_t read_thread() {
  uint32_t thread = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// The same, with blockIdx.x.
__device__ __forceinline__ void read_thread_and_cta(uint32_t& thread, int32_t& cta) {
  asm volatile("mov.u32 %0, %%tid.x; mov.u32 %1, %%ctaid.x;" : "=r"(thread), "=r"(cta));
}

}  // namespace sparsemla::gpu::ptx
