// Shared memory by its 32-bit address, which is what the asynchronous and matrix instructions take.
#pragma once

#include <cstdint>

namespace sparsemla::gpu {

using SharedAddress = uint32_t;

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

// The block's dynamic shared memory. It is 1024-byte aligned, as swizzled tiles need.
template <class Storage>
__device__ __forceinline__ Storage& shared_storage() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_bytes[];
  return *reinterpret_cast<Storage*>(dynamic_shared_bytes);
}

}  // namespace sparsemla::gpu
