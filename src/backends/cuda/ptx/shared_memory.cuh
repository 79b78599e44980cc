// Shared memory by its 32-bit address, which is what the asynchronous and matrix instructions take.
#pragma once

#include <cstdint>

namespace sparsemla::gpu {

using SharedAddress = uint32_t;

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

// The CTA's dynamic shared memory. It is 1024-byte aligned, as swizzled tiles need.
template <class Storage>
__device__ __forceinline__ Storage& shared_storage() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_bytes[];
  return *reinterpret_cast<Storage*>(dynamic_shared_bytes);
}

// The same, for a whole warp. The address goes through an instruction that the compiler cannot repeat at will, so
// that it stays in a register. Otherwise every use, also in inner loops, waits for a special register on Hopper.
template <class Storage>
__device__ __forceinline__ Storage& pinned_shared_storage() {
  const SharedAddress address = __reduce_max_sync(0xFFFFFFFF, shared_address(&shared_storage<Storage>()));
  return *static_cast<Storage*>(__cvta_shared_to_generic(address));
}

}  // namespace sparsemla::gpu
