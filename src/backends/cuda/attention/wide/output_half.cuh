// One warpgroup's 256 channels of the output. A thread has two Q rows, 8 apart, and 2 of every 8 channels.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/carry.cuh"
#include "backends/cuda/attention/totals.cuh"
#include "backends/cuda/attention/wide/storage.cuh"
#include "backends/cuda/ptx/pairs.cuh"
#include "backends/cuda/ptx/registers.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace sparsemla::gpu::sm90::wide {

template <class Config, int kHalf>
class PvMma {
  static constexpr int kChannels = kMlaHead.value_width / 2;
  static constexpr int kFirstChannel = kHalf * kChannels;
  static constexpr DType kType = Config::Row::kPlainType;

 public:
  // One for each split of a stage that holds some of the channels.
  static constexpr int kBlocks = kHalf == 0 ? 1 : 2;

  // Before a tile, if the factors are not all 1 or the carry is due.
  __device__ __forceinline__ void rescale(const Params& params, float2 factors) {
    const auto factor = [&](int i) { return i % 4 < 2 ? factors.x : factors.y; };
    two_level.template precede_rescale<kAccs>(params, kOuterRowSums, each_acc(), factor);
#pragma unroll
    for (int i = 0; i < kAccs; ++i) each_acc()(i) *= factor(i);
  }

  __device__ __forceinline__ void add_outer_acc(const Params& params) {
    two_level.template add_to<kAccs>(params, kOuterRowSums, each_acc());
  }

  // Starts adding 16 keys of a tile.
  __device__ __forceinline__ void add(const uint32_t (&probs)[4], SharedAddress tile, int step, int block = 0) {
    const int first_channel = kFirstChannel + block * kChannels / kBlocks;
    const uint64_t values = ptx::swizzled_descriptor(tile, Config::kChunkBytes);
    ptx::wgmma_rs_transposed<kType>(acc_[block], probs,
                                    ptx::advance_descriptor(values, Config::tile_offset(16 * step, 2 * first_channel)));
  }

  __device__ __forceinline__ void wait_mmas() {
    ptx::wgmma_wait<0>();
#pragma unroll
    for (auto& block : acc_) ptx::pin_registers(block);
  }

  __device__ __forceinline__ void store(const Params& params, const WorkItem& item, const ThreadCoord& coord,
                                        float2 factors) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int q_row = coord.first_q_row + 16 * coord.warp + 8 * side + coord.row();
      std::byte* destination = output_channels(params, item, q_row);
      const bool live = destination != nullptr;
      const float factor = side == 0 ? factors.x : factors.y;
      const auto pair = [&](int block) {
        const float* acc = acc_[4 * block / kBlockAccs] + 4 * block % kBlockAccs + 2 * side;
        return float2{acc[0] * factor, acc[1] * factor};
      };
      if (item.partial != kNoPartial) {
        float* channels = reinterpret_cast<float*>(destination) + kFirstChannel;
#pragma unroll
        for (int block = 0; block < kChannels / 8; ++block) {
          if (live) *reinterpret_cast<float2*>(channels + 8 * block + coord.column()) = pair(block);
        }
      } else {
        uint16_t* channels = reinterpret_cast<uint16_t*>(destination) + kFirstChannel;
#pragma unroll
        for (int block = 0; block < kChannels / 8; block += 2)
          store_blocks(channels + 8 * block, pair(block), pair(block + 1), coord, live);
      }
    }
  }

  TwoLevelAcc<Config::kTileKeys> two_level;

 private:
  __device__ __forceinline__ auto each_acc() {
    return [this](int i) -> float& { return acc_[i / kBlockAccs][i % kBlockAccs]; };
  }

  // Neighbouring lanes trade pairs, so that four lanes write one whole 32-byte sector.
  __device__ __forceinline__ static void store_blocks(uint16_t* channels, float2 first, float2 second,
                                                      const ThreadCoord& coord, bool live) {
    const uint32_t low = ptx::pack_pair<kType>(first.x, first.y);
    const uint32_t high = ptx::pack_pair<kType>(second.x, second.y);
    const bool odd = coord.lane % 2 != 0;
    const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
    if (live)
      *reinterpret_cast<uint2*>(channels + coord.column() + (odd ? 6 : 0)) =
          odd ? uint2{traded, high} : uint2{low, traded};
  }

  static constexpr int kAccs = kChannels / 2;
  static constexpr int kBlockAccs = kAccs / kBlocks;
  float acc_[kBlocks][kBlockAccs] = {};
};

}  // namespace sparsemla::gpu::sm90::wide
