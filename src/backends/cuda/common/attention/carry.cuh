// Tensor cores truncate each addition, so an accumulator drifts low: by about 1% over a million keys. After every
// kRunKeys keys a thread therefore carries its sums over to the workspace, and starts them again from zero.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/params.h"

namespace sparsemla::gpu::attention {

// One thread's sums in the workspace. Its first kCarriedMasses slots are for masses.
class CarriedSums {
 public:
  __device__ __forceinline__ explicit CarriedSums(const Params& params) {
    uint32_t thread = 0;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));  // Keeps the address out of the hot loop's registers.
    own_ = params.carry + blockIdx.x * params.carry_floats + thread;
  }

  __device__ __forceinline__ void clear(int slot) const { __stcg(at(slot), 0.0F); }

  __device__ __forceinline__ void rescale(int slot, float factor) const {
    if (factor != 1.0F) __stcg(at(slot), __ldcg(at(slot)) * factor);
  }

  // One instruction that nothing waits for.
  __device__ __forceinline__ void take(int slot, float& sum) const {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(at(slot)), "f"(sum) : "memory");
    sum = 0.0F;
  }

  __device__ __forceinline__ void give_back(int slot, float& sum) const { sum += __ldcg(at(slot)); }

 private:
  __device__ __forceinline__ float* at(int slot) const { return own_ + slot * kCarryThreads; }

  float* own_;
};

// Counts the tiles of one item.
template <int kTileKeys>
class Carry {
  static constexpr uint32_t kRunTiles = kRunKeys / kTileKeys;

 public:
  __device__ __forceinline__ void count_tile() { ++tiles_; }

  // Asked before a tile is added. If so, `precede_rescale` must be called though no sum is rescaled.
  __device__ __forceinline__ bool is_due() const { return tiles_ % kRunTiles == 0 && tiles_ > 0; }

  // Comes before kCount sums are multiplied by `factor(i)`. `sum(i)` refers to each, and has the slot `first` + i.
  template <int kCount, class Sum, class Factor>
  __device__ __forceinline__ void precede_rescale(const Params& params, int first, const Sum& sum,
                                                  const Factor& factor) const {
    if (__builtin_expect(tiles_ < kRunTiles, 1)) return;
    const CarriedSums carried(params);
#pragma unroll 1
    for (int i = 0; i < kCount && tiles_ == kRunTiles; ++i) carried.clear(first + i);
#pragma unroll
    for (int i = 0; i < kCount; ++i) carried.take(first + i, sum(i));
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) carried.rescale(first + i, factor(i));
  }

  // After the last tile.
  template <int kCount, class Sum>
  __device__ __forceinline__ void finish(const Params& params, int first, const Sum& sum) const {
    if (__builtin_expect(tiles_ <= kRunTiles, 1)) return;
    const CarriedSums carried(params);
#pragma unroll
    for (int i = 0; i < kCount; ++i) carried.give_back(first + i, sum(i));
  }

 private:
  uint32_t tiles_ = 0;
};

}  // namespace sparsemla::gpu::attention
