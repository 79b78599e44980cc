// keys x queries^T for one tile. The keys are the product's rows, so few heads waste nothing, and they pass through
// registers, where e4m3 is widened on the way. A warp has 16 keys and a thread two of them, 8 apart.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/key_scales.cuh"
#include "backends/cuda/common/attention/storage.cuh"
#include "backends/cuda/common/mma.cuh"

namespace sparsemla::gpu::attention {

template <class Config>
class KeyProducts {
  using Arch = typename Config::Arch;
  using Row = typename Config::Row;
  using Sums = float[Config::kSums];

 public:
  __device__ __forceinline__ KeyProducts(const std::byte* tile, const Seat& seat)
      : seat_(seat),
        lane_row_(shared_address(tile) + (seat.warp * kWarpKeys + seat.lane % 16) * Row::kStride + seat.lane / 16 * 16),
        scales_{KeyScales<Config>(tile + (seat.warp * kWarpKeys + seat.row()) * Row::kStride),
                KeyScales<Config>(tile + (seat.warp * kWarpKeys + seat.row() + 8) * Row::kStride)} {}

  // A key's sums are its products divided by 2 to this power.
  __device__ __forceinline__ int exponent(int key) const { return scales_[key].exponent(); }

  // Also leaves the groups' scales in `group_scales`.
  __device__ __forceinline__ void multiply(Sums& sums, Storage<Config>& shared, GroupScales<Config>& group_scales,
                                           bool split_queries) const {
    // The plain chunks need no conversion, so they give the tensor cores work at once.
    add_plain(sums, shared_address(shared.queries) + Row::kQuantizedChunks * Config::kOperandBytes, true);
    if constexpr (Row::kQuantizedChunks > 0) add_quantized(sums, shared_address(shared.queries), group_scales);
    Arch::finish_products(sums);
    if (Row::kPlainType == DType::kBFloat16 && split_queries) {
      add_plain(sums, shared_address(shared.second_terms()), false);
      Arch::finish_products(sums);
    }
  }

 private:
  // The queries for one half of a chunk.
  __device__ __forceinline__ static auto query_columns(SharedAddress queries, int half) {
    return Arch::template columns_at<Config::kLines>(queries, half / 2 * Config::kOperandBytes + half % 2 * 64);
  }

  __device__ __forceinline__ void add_plain(Sums& sums, SharedAddress queries, bool first) const {
#pragma unroll
    for (int half = 0; half < 2 * Row::kPlainChunks; ++half) {
      Fragments keys;
      load_blocks(keys[0], lane_row_ + Row::kPlainOffset + half * 64);
      load_blocks(keys[1], lane_row_ + Row::kPlainOffset + half * 64 + 32);
      if constexpr (Row::kGroupScales) scale<DType::kBFloat16>(keys, scales_[0].inverse(), scales_[1].inverse());
      Arch::template add_products<Row::kPlainType>(sums, keys, query_columns(queries, half), first && half == 0);
    }
  }

  __device__ __forceinline__ void add_quantized(Sums& sums, SharedAddress queries,
                                                GroupScales<Config>& group_scales) const {
    constexpr int kHalves = 2 * Row::kQuantizedChunks;
    constexpr int kGroupHalves = 2 * Row::kGroupChunks;
    uint32_t bytes[4];
    load_blocks(bytes, lane_row_ + Row::kQuantizedOffset);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      Fragments keys;
#pragma unroll
      for (int block = 0; block < 4; ++block)
        Arch::widen(bytes[block], keys[block / 2][block % 2], keys[block / 2][block % 2 + 2]);
      if (half + 1 < kHalves) load_blocks(bytes, lane_row_ + Row::kQuantizedOffset + (half + 1) * 32);
      if constexpr (Row::kGroupScales) {
        const uint32_t upper = scales_[0].remainder(half / kGroupHalves);
        const uint32_t lower = scales_[1].remainder(half / kGroupHalves);
        if (half % kGroupHalves == 0) share_scales(group_scales, half / kGroupHalves, upper, lower);
        scale<DType::kFloat16>(keys, upper, lower);
      }
      Arch::template add_products<DType::kFloat16>(sums, keys, query_columns(queries, half),
                                                   Row::kPlainChunks == 0 && half == 0);
    }
  }

  template <DType kType>
  __device__ __forceinline__ static void scale(Fragments& keys, uint32_t upper, uint32_t lower) {
#pragma unroll
    for (auto& step : keys) {
#pragma unroll
      for (int block = 0; block < 4; ++block)
        step[block] = multiply_pairs<kType>(step[block], block % 2 == 0 ? upper : lower);
    }
  }

  // Four lanes hold the same two keys, and the first two write one each.
  __device__ __forceinline__ void share_scales(GroupScales<Config>& group_scales, int group, uint32_t upper,
                                               uint32_t lower) const {
    uint16_t* pairs = group_scales.halves[group][seat_.row() / 2] + seat_.warp * 4 + seat_.row() % 2;
    if (seat_.lane % 4 < 2) pairs[seat_.lane % 4 * 2] = static_cast<uint16_t>(seat_.lane % 4 == 0 ? upper : lower);
  }

  const Seat seat_;
  const SharedAddress lane_row_;
  const KeyScales<Config> scales_[2];
};

}  // namespace sparsemla::gpu::attention
