// Where the general kernel applies a key's scales, and what it does with a key whose 16-bit channels dwarf them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/general/storage.cuh"
#include "backends/cuda/attention/softmax_state.cuh"
#include "backends/cuda/ptx/pairs.cuh"

namespace sparsemla::gpu::attention::general {

template <class Config>
struct Scaling {
  using Row = typename Config::Row;
  using Traits = typename Config::Traits;

  // There are three ways to apply group scales. An accumulator for each group takes the fewest instructions, but the
  // most registers. A chain rescales one accumulator between groups; it must wait for the MMAs, which costs wgmma 4 to
  // 7%. Scaling the keys in f16 is exact only for powers of two.
  static constexpr bool kScalesAcc = Row::kGroupScales && Row::kGroups * Config::kAccs <= Traits::kSpareRegisters;
  static constexpr bool kChainsGroups = Row::kScaleType == ScaleType::kFloat32 && !kScalesAcc && !Traits::kWgmma;
  static constexpr bool kScalesKeys = Row::kGroupScales && !kScalesAcc && !kChainsGroups;

  // Whether some MMA sums in units of the key's exponent, which its 16-bit channels could then overflow. If so QK does,
  // and multiplies them by 2^kPlainShift more. They then overflow there first, from 2^72 units on, at no cost.
  static constexpr bool kInKeyUnits = kScalesKeys || (Row::kGroupScales && Config::kPlainValues);
  static constexpr bool kMayOverflow = kInKeyUnits && Row::kPlainChunks > 0;
  static constexpr int kPlainShift = kMayOverflow ? 56 : Row::kAccShift;
};

// The 16-bit channels of a key, for one thread. If they overflow, the FP8 channels are below 2^-56 of them, and are
// left out.
template <class Config>
class PlainChannels {
  using Row = typename Config::Row;
  static constexpr int kPlainShift = Scaling<Config>::kPlainShift;
  static constexpr int kPairs = kChunkChannels / 2;
  static_assert(Row::kPlainChunks == 1);

 public:
  __device__ __forceinline__ explicit PlainChannels(const std::byte* row)
      : pairs_(reinterpret_cast<const uint32_t*>(row + Row::kPlainOffset)) {}

  // The least exponent in whose units they do not overflow. It is very low if one of them is not finite.
  __device__ __forceinline__ int least_exponent() const {
    uint32_t largest = 0;
#pragma unroll 1
    for (int pair = 0; pair < kPairs; ++pair)
      largest = max(largest, max(pairs_[pair] << 16 & INT32_MAX, pairs_[pair] & INT32_MAX));
    const int exponent = exponent_of(__uint_as_float(largest));
    return exponent == 128 ? INT32_MIN : exponent + kPlainShift - 127;
  }

  // In units of 2^kAccShift.
  __device__ __forceinline__ float dot(Operand<Config::kQRows>& queries, int q_row) const {
    float sum = 0.0F;
#pragma unroll 1
    for (int pair = 0; pair < kPairs; ++pair) {
      const float2 query = ptx::unpack_pair<Row::kPlainType>((&queries.piece(q_row, pair / 4).x)[pair % 4]);
      const float2 key = ptx::unpack_pair<Row::kPlainType>(pairs_[pair]);
      sum = fmaf(query.y, key.y, fmaf(query.x, key.x, sum));
    }
    return sum * power_of_two(kPlainShift - Row::kAccShift);
  }

 private:
  const uint32_t* pairs_;
};

}  // namespace sparsemla::gpu::attention::general
