// Tensor cores truncate each addition, so an accumulator drifts low: by about 1% over a million keys. After every
// kRunKeys keys a thread therefore carries its sums over to the workspace, and starts them again from zero.
#pragma once

#include <cstdint>
#include <cuda/std/utility>

#include "backends/cuda/attention/params.h"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/registers.cuh"

namespace sparsemla::gpu::attention {

// One thread's sums in the workspace, in vectors of four slots. The first kCarriedMasses slots are for masses.
class CarriedSums {
 public:
  __device__ __forceinline__ explicit CarriedSums(const Params& params) {
    const uint32_t thread = ptx::read_thread();  // Keeps the address out of the hot loop's registers.
    own_ = reinterpret_cast<float4*>(params.carry + blockIdx.x * params.carry_floats) + thread;
  }

  __device__ __forceinline__ float4 load(int slot) const { return __ldcg(at(slot)); }
  __device__ __forceinline__ void store(int slot, float4 sums) const { __stcg(at(slot), sums); }

  // Nothing waits for it.
  __device__ __forceinline__ void add(int slot, float4 sums) const { ptx::red_add(at(slot), sums); }

 private:
  __device__ __forceinline__ float4* at(unsigned slot) const { return own_ + slot / 4 * kCarryThreads; }

  float4* own_;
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
    for (int i = 0; i < kCount && tiles_ == kRunTiles; i += 4) carried.store(first + i, {});
    move_out<kCount>(carried, first, sum);
#pragma unroll 1
    for (int i = 0; i < kCount; i += 4) {
      const float4 by{factor(i), factor(i + 1), factor(i + 2), factor(i + 3)};
      if (by.x == 1.0F && by.y == 1.0F && by.z == 1.0F && by.w == 1.0F) continue;
      const float4 sums = carried.load(first + i);
      carried.store(first + i, {sums.x * by.x, sums.y * by.y, sums.z * by.z, sums.w * by.w});
    }
  }

  // After the last tile. If so, the sums must get their carry back.
  __device__ __forceinline__ bool was_used() const { return __builtin_expect(tiles_ > kRunTiles, 0); }

  // The sums go out first, which frees their registers for all the loads at once.
  template <int kCount, class Sum>
  __device__ __forceinline__ static void add_to(const Params& params, int first, const Sum& sum) {
    const CarriedSums carried(params);
    move_out<kCount>(carried, first, sum);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 sums = carried.load(first + i);
#pragma unroll
      for (int j = 0; j < min_of(kCount, 4); ++j) sum(i + j) = (&sums.x)[j];
    }
  }

 private:
  template <int kCount, class Sum>
  __device__ __forceinline__ static void move_out(const CarriedSums& carried, int first, const Sum& sum) {
    const auto take = [&](int i) { return i < kCount ? cuda::std::exchange(sum(i), 0.0F) : 0.0F; };
#pragma unroll
    for (int i = 0; i < kCount; i += 4) carried.add(first + i, {take(i), take(i + 1), take(i + 2), take(i + 3)});
  }

  uint32_t tiles_ = 0;
};

}  // namespace sparsemla::gpu::attention
