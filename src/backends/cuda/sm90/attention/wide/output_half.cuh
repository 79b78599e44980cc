// One warpgroup's 256 channels of the output. A thread has two lines, 8 apart, and 2 of every 8 channels.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/totals.cuh"
#include "backends/cuda/common/pairs.cuh"
#include "backends/cuda/sm90/attention/wide/storage.cuh"

namespace sparsemla::sm90::wide {

template <class Config>
class OutputHalf {
  static constexpr int kChannels = kValueChannels / 2;
  static constexpr DType kType = Config::Row::kPlainType;

 public:
  __device__ __forceinline__ explicit OutputHalf(int half) : first_channel_(half * kChannels) {
#pragma unroll
    for (float& sum : sums_) sum = 0.0F;
  }

  __device__ __forceinline__ void rescale(float2 factors) {
    if (!__any_sync(kAllLanes, factors.x != 1.0F || factors.y != 1.0F)) return;
#pragma unroll
    for (int i = 0; i < kChannels / 2; ++i) sums_[i] *= i % 4 < 2 ? factors.x : factors.y;
  }

  // Starts adding 16 keys of a tile.
  __device__ __forceinline__ void add(const uint32_t (&weights)[4], SharedAddress tile, int step) {
    const uint64_t values = swizzled_descriptor(tile + Config::tile_offset(0, 2 * first_channel_), Config::kChunkBytes);
    fence_products();
    wgmma_256_columns<kType>(sums_, weights, advance_descriptor(values, Config::tile_offset(16 * step, 0)));
    commit_products();
  }

  __device__ __forceinline__ void finish_adding() { AttentionArch::finish_products(sums_); }

  __device__ __forceinline__ void store(const Params& params, const WorkItem& item, const Seat& seat,
                                        float2 factors) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int line = seat.first_line + 16 * seat.warp + 8 * side + seat.row();
      std::byte* destination = line_channels(params, item, line);
      const bool live = destination != nullptr;
      const float factor = side == 0 ? factors.x : factors.y;
      const auto pair = [&](int block) {
        return float2{sums_[4 * block + 2 * side] * factor, sums_[4 * block + 2 * side + 1] * factor};
      };
      if (item.slot != kNoSlot) {
        float* channels = reinterpret_cast<float*>(destination) + first_channel_;
#pragma unroll
        for (int block = 0; block < kChannels / 8; ++block) {
          if (live) *reinterpret_cast<float2*>(channels + 8 * block + seat.column()) = pair(block);
        }
      } else {
        uint16_t* channels = reinterpret_cast<uint16_t*>(destination) + first_channel_;
#pragma unroll
        for (int block = 0; block < kChannels / 8; block += 2)
          store_blocks(channels + 8 * block, pair(block), pair(block + 1), seat, live);
      }
    }
  }

 private:
  // Neighbouring lanes trade pairs, so that four lanes write one whole 32-byte sector.
  __device__ __forceinline__ static void store_blocks(uint16_t* channels, float2 first, float2 second, const Seat& seat,
                                                      bool live) {
    const uint32_t low = pack_pair<kType>(first.x, first.y);
    const uint32_t high = pack_pair<kType>(second.x, second.y);
    const bool odd = seat.lane % 2 != 0;
    const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
    if (live)
      *reinterpret_cast<uint2*>(channels + seat.column() + (odd ? 6 : 0)) =
          odd ? uint2{traded, high} : uint2{low, traded};
  }

  const int first_channel_;
  float sums_[kChannels / 2];
};

}  // namespace sparsemla::sm90::wide
