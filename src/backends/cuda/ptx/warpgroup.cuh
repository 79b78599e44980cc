// What all wgmma instructions share: ordering, operand descriptors and the register budget.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/shared_memory.cuh"

namespace sparsemla::sm90 {

inline constexpr int kWarpgroupThreads = 128;

// Comes between ordinary writes of registers and the products that use them.
__device__ __forceinline__ void fence_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of an accumulator across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void pin_registers(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// A tile of 128-byte rows that starts on a multiple of 1024 bytes, with 16-byte piece p of row r stored at p ^ (r % 8).
// `address` may point up to 127 bytes into the first row. `column_tile_bytes` matters only to a transposed operand
// wider than one such tile, and is the distance from one to the next.
__device__ __forceinline__ uint64_t swizzled_descriptor(gpu::SharedAddress address, uint32_t column_tile_bytes = 16) {
  constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return (((address & 0x3FFFF) / 16) | (column_tile_bytes / 16) << 16) | kEightRows | kSwizzle128;
}

// The same, made by an addition that the compiler cannot see through. It then moves along by adding bytes / 16 in one
// instruction, where the compiler would write both halves anew for each product.
__device__ __forceinline__ uint64_t opaque_swizzled_descriptor(gpu::SharedAddress address) {
  uint64_t descriptor = swizzled_descriptor(0);
  asm("add.u64 %0, %0, %1;" : "+l"(descriptor) : "l"(uint64_t{(address & 0x3FFFF) / 16}));
  return descriptor;
}

// The same operand `bytes` further on. The address field cannot carry, so one 32-bit addition does it.
__device__ __forceinline__ uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & 0xFFFFFFFF00000000) | (static_cast<uint32_t>(descriptor) + bytes / 16);
}

// A whole warpgroup gives up registers, or waits to take those that others gave up.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace sparsemla::sm90
