// keys x queries^T for one tile. The keys are the product's rows, so few heads waste nothing, and they pass through
// registers, where e4m3 is widened on the way. A warp has 16 keys and a thread two of them, 8 apart.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/key_scales.cuh"
#include "backends/cuda/attention/general/product_stream.cuh"
#include "backends/cuda/attention/general/storage.cuh"
#include "backends/cuda/attention/totals.cuh"
#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/ptx/pairs.cuh"

namespace sparsemla::gpu::attention {

template <class Config>
class KeyProducts {
  using Arch = typename Config::Arch;
  using Row = typename Config::Row;
  using Sums = float[Config::kSums];

  // Three ways to apply group scales. Keeping each group's sums apart takes the fewest instructions, but registers for
  // all of them. Passing the sums from each group's units to the next one's must wait for the products, which costs
  // asynchronous ones 4 to 7%. Scaling the keys in f16 is exact only for powers of two.
  static constexpr bool kScalesSums = Row::kGroupScales && Row::kGroups * Config::kSums <= Arch::kSpareRegisters;
  static constexpr bool kChainsGroups = Row::kScaleType == ScaleType::kFloat32 && !kScalesSums && !Arch::kAsyncProducts;
  static constexpr bool kScalesKeys = Row::kGroupScales && !kScalesSums && !kChainsGroups;
  using GroupSums = Sums[max_of(Row::kGroups, 1)];

 public:
  // `rows` are the warp's own.
  __device__ __forceinline__ KeyProducts(const std::byte* rows, const Seat& seat)
      : seat_(seat),
        lane_row_(shared_address(rows) + seat.lane % 16 * Row::kStride + seat.lane / 16 * 16),
        scales_{KeyScales<Config>(rows + seat.row() * Row::kStride),
                KeyScales<Config>(rows + (seat.row() + 8) * Row::kStride)} {
#pragma unroll
    for (int group = 0; group < Row::kGroups; ++group)
      remainders_[group] = ptx::pack_pair<DType::kFloat16>(scales_[0].remainder(group), scales_[1].remainder(group));
  }

  __device__ __forceinline__ int exponent(int key) const { return scales_[key].exponent(); }

  __device__ __forceinline__ uint32_t inverse_scales() const {
    return __byte_perm(scales_[0].inverse(), scales_[1].inverse(), 0x5410);
  }

  // What a key's sums must be multiplied by.
  __device__ __forceinline__ float unit(int key) const {
    return kScalesKeys ? power_of_two(exponent(key) - Row::kSumShift) : 1.0F;
  }

  // Also fills `group_scales`.
  __device__ __forceinline__ void multiply(Sums& sums, Storage<Config>& shared, GroupScales<Config>& group_scales,
                                           bool split_queries) const {
    const SharedAddress queries = shared_address(shared.queries);
    GroupSums group_sums;
    const SharedAddress plain_queries = queries + Row::kQuantizedChunks * Config::kOperandBytes;
    // The plain chunks need no conversion, so they give the tensor cores work at once. A chain ends in their units.
    if constexpr (!kChainsGroups) add_plain(sums, plain_queries, true);
    add_quantized(sums, group_sums, queries);
    if constexpr (kChainsGroups) {
      add_plain(sums, plain_queries, false, [&] {
        share_scales(group_scales);
        leave_group(sums, Row::kGroups - 1);
      });
    } else {
      share_scales(group_scales);
    }
    if constexpr (kScalesSums) {
#pragma unroll
      for (Sums& group : group_sums) Arch::finish_products(group);
    }
    Arch::finish_products(sums);
    if (Row::kPlainType == DType::kBFloat16 && split_queries) {
      add_plain(sums, shared_address(shared.second_terms()), false);
      Arch::finish_products(sums);
    }
    if constexpr (kScalesSums) add_groups(sums, group_sums);
  }

 private:
  __device__ __forceinline__ static auto query_columns(SharedAddress queries, int step) {
    return Arch::template columns_at<Config::kLines>(queries, step / 2 * Config::kOperandBytes + step % 2 * 64);
  }

  // `before()` runs while the first loads are on their way.
  template <class Before = Nothing>
  __device__ __forceinline__ void add_plain(Sums& sums, SharedAddress queries, bool first,
                                            const Before& before = {}) const {
    if constexpr (Row::kPlainChunks == 0) {
      before();
    } else {
      stream_products<Config, 2 * Row::kPlainChunks, Config::kKeyPace.plain()>(
          [&](int step) {
            Fragments keys;
            ptx::ldmatrix_x4(keys.blocks[0], lane_row_ + Row::kPlainOffset + step * 64);
            ptx::ldmatrix_x4(keys.blocks[1], lane_row_ + Row::kPlainOffset + step * 64 + 32);
            return keys;
          },
          [&](int /*step*/, Fragments keys) {
            if constexpr (kScalesKeys)
              scale<DType::kBFloat16>(keys, scales_[0].inverse(Row::kSumShift), scales_[1].inverse(Row::kSumShift));
            return keys;
          },
          [&](int step, const Fragments& keys) {
            Arch::template add_products<Row::kPlainType>(sums, keys, query_columns(queries, step), first && step == 0);
          },
          before);
    }
  }

  __device__ __forceinline__ void add_quantized(Sums& sums, GroupSums& group_sums, SharedAddress queries) const {
    constexpr int kGroupSteps = 2 * Row::kGroupChunks;
    if constexpr (Row::kQuantizedChunks > 0) {
      stream_products<Config, 2 * Row::kQuantizedChunks, Config::kKeyPace>(
          [&](int step) {
            ByteBlocks bytes;
            ptx::ldmatrix_x4(bytes.blocks, lane_row_ + Row::kQuantizedOffset + step * 32);
            return bytes;
          },
          [&](int step, const ByteBlocks& bytes) {
            Fragments keys;
#pragma unroll
            for (int block = 0; block < 4; ++block) {
              Arch::widen(bytes.blocks[block], keys.blocks[block / 2][block % 2],
                          keys.blocks[block / 2][block % 2 + 2]);
            }
            if constexpr (kScalesKeys) {
              const uint32_t both = remainders_[step / kGroupSteps];
              scale<DType::kFloat16>(keys, ptx::half_twice<0>(both), ptx::half_twice<1>(both));
            }
            // After the last batch's widening, which then hides the wait.
            constexpr int kBatch = Config::kKeyPace.batch;
            if (kChainsGroups && step >= kGroupSteps && step % kGroupSteps == kBatch - 1) {
              leave_group(sums, step / kGroupSteps - 1);
            }
            return keys;
          },
          [&](int step, const Fragments& keys) {
            const bool first =
                kScalesSums ? step % kGroupSteps == 0 : (kChainsGroups || Row::kPlainChunks == 0) && step == 0;
            Arch::template add_products<DType::kFloat16>(kScalesSums ? group_sums[step / kGroupSteps] : sums, keys,
                                                         query_columns(queries, step), first);
          });
    }
  }

  __device__ __forceinline__ void leave_group(Sums& sums, int group) const {
    float ratios[2];
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      ratios[key] = scales_[key].nonzero(group);
      if (group + 1 < Row::kGroups) ratios[key] *= ptx::rcp_approx(scales_[key].nonzero(group + 1));
    }
    Arch::finish_products(sums);
#pragma unroll
    for (int i = 0; i < Config::kSums; ++i) sums[i] *= ratios[i / 2 % 2];
  }

  template <DType kType>
  __device__ __forceinline__ static void scale(Fragments& keys, uint32_t upper, uint32_t lower) {
#pragma unroll
    for (auto& blocks : keys.blocks) {
#pragma unroll
      for (int block = 0; block < 4; ++block)
        blocks[block] = ptx::multiply_pairs<kType>(blocks[block], block % 2 == 0 ? upper : lower);
    }
  }

  __device__ __forceinline__ void add_groups(Sums& sums, const GroupSums& group_sums) const {
#pragma unroll
    for (int i = 0; i < Config::kSums; ++i) {
      const KeyScales<Config>& key = scales_[i / 2 % 2];
      if constexpr (Row::kPlainChunks == 0) sums[i] = 0.0F;
#pragma unroll
      for (int group = 0; group < Row::kGroups; ++group)
        sums[i] = fmaf(group_sums[group][i], key.whole(group), sums[i]);
    }
  }

  // Four lanes hold the same two keys, and each writes one of them for every other group.
  __device__ __forceinline__ void share_scales(GroupScales<Config>& group_scales) const {
    const int key = seat_.lane % 2;
    const int parity = seat_.lane / 2 % 2;
#pragma unroll
    for (int first = 0; first < Row::kGroups; first += 2) {
      const uint32_t both = parity == 0 ? remainders_[first] : remainders_[min_of(first + 1, Row::kGroups - 1)];
      if (first + parity < Row::kGroups) {
        group_scales.halves[first + parity][seat_.row() / 2][seat_.warp * 4 + key * 2 + seat_.row() % 2] =
            static_cast<uint16_t>(both >> (16 * key));
      }
    }
  }

  const Seat seat_;
  const SharedAddress lane_row_;
  const KeyScales<Config> scales_[2];
  uint32_t remainders_[max_of(Row::kGroups, 1)] = {};  // Those of both keys, in f16.
};

}  // namespace sparsemla::gpu::attention
