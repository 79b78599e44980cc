// One warpgroup's 256 channels of the output. A thread has two lines, 8 apart, and 2 of every 8 channels.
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
class OutputHalf {
  static constexpr int kChannels = kMlaHead.value_width / 2;
  static constexpr int kFirstChannel = kHalf * kChannels;
  static constexpr DType kType = Config::Row::kPlainType;

 public:
  // One for each part of a stage that holds some of the channels.
  static constexpr int kBlocks = kHalf == 0 ? 1 : 2;

  // Before a tile, if the factors are not all 1 or the carry is due.
  __device__ __forceinline__ void rescale(const Params& params, float2 factors) {
    const auto factor = [&](int i) { return i % 4 < 2 ? factors.x : factors.y; };
    carry.template precede_rescale<kSums>(params, kCarriedMasses, each_sum(), factor);
#pragma unroll
    for (int i = 0; i < kSums; ++i) each_sum()(i) *= factor(i);
  }

  __device__ __forceinline__ void add_carry(const Params& params) {
    carry.template add_to<kSums>(params, kCarriedMasses, each_sum());
  }

  // Starts adding 16 keys of a tile.
  __device__ __forceinline__ void add(const uint32_t (&weights)[4], SharedAddress tile, int step, int block = 0) {
    const int first_channel = kFirstChannel + block * kChannels / kBlocks;
    const uint64_t values = ptx::swizzled_descriptor(tile, Config::kChunkBytes);
    ptx::wgmma_rs_transposed<kType>(sums_[block], weights,
                                    ptx::advance_descriptor(values, Config::tile_offset(16 * step, 2 * first_channel)));
  }

  __device__ __forceinline__ void finish_adding() {
    ptx::wgmma_wait<0>();
#pragma unroll
    for (auto& block : sums_) ptx::pin_registers(block);
  }

  __device__ __forceinline__ void store(const Params& params, const WorkItem& item, const Seat& seat,
                                        float2 factors) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int line = seat.first_line + 16 * seat.warp + 8 * side + seat.row();
      std::byte* destination = line_channels(params, item, line);
      const bool live = destination != nullptr;
      const float factor = side == 0 ? factors.x : factors.y;
      const auto pair = [&](int block) {
        const float* sums = sums_[4 * block / kBlockSums] + 4 * block % kBlockSums + 2 * side;
        return float2{sums[0] * factor, sums[1] * factor};
      };
      if (item.slot != kNoSlot) {
        float* channels = reinterpret_cast<float*>(destination) + kFirstChannel;
#pragma unroll
        for (int block = 0; block < kChannels / 8; ++block) {
          if (live) *reinterpret_cast<float2*>(channels + 8 * block + seat.column()) = pair(block);
        }
      } else {
        uint16_t* channels = reinterpret_cast<uint16_t*>(destination) + kFirstChannel;
#pragma unroll
        for (int block = 0; block < kChannels / 8; block += 2)
          store_blocks(channels + 8 * block, pair(block), pair(block + 1), seat, live);
      }
    }
  }

  Carry<Config::kTileKeys> carry;

 private:
  __device__ __forceinline__ auto each_sum() {
    return [this](int i) -> float& { return sums_[i / kBlockSums][i % kBlockSums]; };
  }

  // Neighbouring lanes trade pairs, so that four lanes write one whole 32-byte sector.
  __device__ __forceinline__ static void store_blocks(uint16_t* channels, float2 first, float2 second, const Seat& seat,
                                                      bool live) {
    const uint32_t low = ptx::pack_pair<kType>(first.x, first.y);
    const uint32_t high = ptx::pack_pair<kType>(second.x, second.y);
    const bool odd = seat.lane % 2 != 0;
    const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
    if (live)
      *reinterpret_cast<uint2*>(channels + seat.column() + (odd ? 6 : 0)) =
          odd ? uint2{traded, high} : uint2{low, traded};
  }

  static constexpr int kSums = kChannels / 2;
  static constexpr int kBlockSums = kSums / kBlocks;
  float sums_[kBlocks][kBlockSums] = {};
};

}  // namespace sparsemla::gpu::sm90::wide
