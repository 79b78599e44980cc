// Hopper's warpgroup MMA. Warp w holds rows 16 w to 16 w + 15 of the accumulator, laid out as for mma.sync.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/registers.cuh"
#include "backends/cuda/ptx/shared_memory.cuh"
#include "sparsemla/tensor.h"

namespace sparsemla::gpu {

inline constexpr int kWarpgroupThreads = 128;

namespace ptx {

// Comes between ordinary writes of registers and the MMAs that use them.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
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
// instruction, where the compiler would write both halves anew for each MMA.
__device__ __forceinline__ uint64_t opaque_swizzled_descriptor(gpu::SharedAddress address) {
  uint64_t descriptor = swizzled_descriptor(0);
  asm("add.u64 %0, %0, %1;" : "+l"(descriptor) : "l"(uint64_t{(address & 0x3FFFF) / 16}));
  return descriptor;
}

// The same operand `bytes` further on. The address field cannot carry, so one 32-bit addition does it.
__device__ __forceinline__ uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & 0xFFFFFFFF00000000) | (static_cast<uint32_t>(descriptor) + bytes / 16);
}

// Accumulators must be spelled out one register at a time.
#define SPARSEMLA_ACC_8(s, i)                                                                           \
  "+f"(s[i]), "+f"(s[(i) + 1]), "+f"(s[(i) + 2]), "+f"(s[(i) + 3]), "+f"(s[(i) + 4]), "+f"(s[(i) + 5]), \
      "+f"(s[(i) + 6]), "+f"(s[(i) + 7])
#define SPARSEMLA_ACC_16(s, i) SPARSEMLA_ACC_8(s, i), SPARSEMLA_ACC_8(s, (i) + 8)
#define SPARSEMLA_ACC_32(s, i) SPARSEMLA_ACC_16(s, i), SPARSEMLA_ACC_16(s, (i) + 16)
#define SPARSEMLA_ACC_64(s, i) SPARSEMLA_ACC_32(s, i), SPARSEMLA_ACC_32(s, (i) + 32)
#define SPARSEMLA_ACC_96(s, i) SPARSEMLA_ACC_64(s, i), SPARSEMLA_ACC_32(s, (i) + 64)
#define SPARSEMLA_ACC_128(s, i) SPARSEMLA_ACC_64(s, i), SPARSEMLA_ACC_64(s, (i) + 64)

#define SPARSEMLA_FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SPARSEMLA_FIRST_16 SPARSEMLA_FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SPARSEMLA_FIRST_32 \
  SPARSEMLA_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SPARSEMLA_FIRST_64                                                           \
  SPARSEMLA_FIRST_32                                                                 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SPARSEMLA_FIRST_96                                                           \
  SPARSEMLA_FIRST_64                                                                 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SPARSEMLA_FIRST_128                                                                      \
  SPARSEMLA_FIRST_96                                                                             \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// Expands the SPARSEMLA_WGMMA in force with the type's name in PTX.
#define SPARSEMLA_FOR_TYPE(dtype, ...)                  \
  if constexpr ((dtype) == DType::kBFloat16) {          \
    SPARSEMLA_WGMMA("bf16" __VA_OPT__(, ) __VA_ARGS__); \
  } else {                                              \
    SPARSEMLA_WGMMA("f16" __VA_OPT__(, ) __VA_ARGS__);  \
  }

// acc[64 x n] += a[64 x 16] * b[n x 16]^T with `a` in registers, for n = 16, 32 or 64.
// To start from zero, `overwrite`: zeros written by other instructions can make ptxas serialise the MMAs.
template <DType kType, int kAccs>
__device__ __forceinline__ void wgmma_rs(float (&acc)[kAccs], const uint32_t (&a)[4], uint64_t b, bool overwrite) {
#define SPARSEMLA_WGMMA(type, n, count, inputs, flag)                                                   \
  asm volatile("{ .reg .pred keep; setp.eq.u32 keep, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
               "k16.f32." type "." type " {" SPARSEMLA_FIRST_##count "}, " inputs ", keep, 1, 1, 0; }"  \
               : SPARSEMLA_ACC_##count(acc, 0)                                                          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<uint32_t>(overwrite)))
  if constexpr (kAccs == 8) {
    SPARSEMLA_FOR_TYPE(kType, 16, 8, "{%8, %9, %10, %11}, %12", "%13");
  } else if constexpr (kAccs == 16) {
    SPARSEMLA_FOR_TYPE(kType, 32, 16, "{%16, %17, %18, %19}, %20", "%21");
  } else {
    static_assert(kAccs == 32);
    SPARSEMLA_FOR_TYPE(kType, 64, 32, "{%32, %33, %34, %35}, %36", "%37");
  }
#undef SPARSEMLA_WGMMA
}

// The same with `a` in shared memory too. If transposed, its 64 side is the contiguous one.
template <DType kType, bool kTransposedA = false, int kAccs>
__device__ __forceinline__ void wgmma_ss(float (&acc)[kAccs], uint64_t a, uint64_t b, bool overwrite) {
#define SPARSEMLA_WGMMA(type, n, count, inputs, flag, transposed)                                                      \
  asm volatile("{ .reg .pred keep; setp.eq.u32 keep, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n                \
               "k16.f32." type "." type " {" SPARSEMLA_FIRST_##count "}, " inputs ", keep, 1, 1, " transposed ", 0; }" \
               : SPARSEMLA_ACC_##count(acc, 0)                                                                         \
               : "l"(a), "l"(b), "r"(static_cast<uint32_t>(overwrite)), "n"(kTransposedA ? 1 : 0))
  if constexpr (kAccs == 8) {
    SPARSEMLA_FOR_TYPE(kType, 16, 8, "%8, %9", "%10", "%11");
  } else if constexpr (kAccs == 16) {
    SPARSEMLA_FOR_TYPE(kType, 32, 16, "%16, %17", "%18", "%19");
  } else {
    static_assert(kAccs == 32);
    SPARSEMLA_FOR_TYPE(kType, 64, 32, "%32, %33", "%34", "%35");
  }
#undef SPARSEMLA_WGMMA
}

// acc[64 x n] += a[64 x 16] * b[16 x n], where b's rows are contiguous, for n = 128 or 256.
template <DType kType, int kAccs>
__device__ __forceinline__ void wgmma_rs_transposed(float (&acc)[kAccs], const uint32_t (&a)[4], uint64_t b) {
#define SPARSEMLA_WGMMA(type, n, count, inputs)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" SPARSEMLA_FIRST_##count \
               "}, " inputs ", 1, 1, 1, 1;"                                                                 \
               : SPARSEMLA_ACC_##count(acc, 0)                                                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  if constexpr (kAccs == 64) {
    SPARSEMLA_FOR_TYPE(kType, 128, 64, "{%64, %65, %66, %67}, %68");
  } else {
    static_assert(kAccs == 128);
    SPARSEMLA_FOR_TYPE(kType, 256, 128, "{%128, %129, %130, %131}, %132");
  }
#undef SPARSEMLA_WGMMA
}

#undef SPARSEMLA_FOR_TYPE

inline constexpr int kWgmmaE4m3K = 32;

// acc[64 x n] = a[64 x 32] * b[n x 32]^T, plus the old acc if kAdd, for n = 64, 128, 192 or 256.
template <bool kAdd, int kAccs>
__device__ __forceinline__ void wgmma_e4m3(float (&acc)[kAccs], uint64_t a, uint64_t b) {
#define SPARSEMLA_WGMMA(n, count, inputs)                                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" SPARSEMLA_FIRST_##count "}, " inputs \
                                                                                                    ", 1, 1;"    \
               : SPARSEMLA_ACC_##count(acc, 0)                                                                   \
               : "l"(a), "l"(b), "n"(kAdd ? 1 : 0))
  if constexpr (kAccs == 32) {
    SPARSEMLA_WGMMA(64, 32, "%32, %33, %34");
  } else if constexpr (kAccs == 64) {
    SPARSEMLA_WGMMA(128, 64, "%64, %65, %66");
  } else if constexpr (kAccs == 96) {
    SPARSEMLA_WGMMA(192, 96, "%96, %97, %98");
  } else {
    static_assert(kAccs == 128);
    SPARSEMLA_WGMMA(256, 128, "%128, %129, %130");
  }
#undef SPARSEMLA_WGMMA
}

}  // namespace ptx
}  // namespace sparsemla::gpu
