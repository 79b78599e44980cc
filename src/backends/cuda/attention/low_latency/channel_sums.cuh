// A tile's third step: a warp adds values^T x weights^T to its 32 channels of every line, in two *slabs* of 16.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/channel_pairs.cuh"
#include "backends/cuda/attention/low_latency/storage.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace sparsemla::gpu::sm90::short_parts {

template <class Shape>
class ChannelSums {
  using Row = typename Shape::Row;
  static constexpr int kLineBlocks = Shape::kLines / 8;
  static constexpr int kWarpChannels = kMlaHead.value_width / kWarps;
  static constexpr int kSlabs = kWarpChannels / 16;
  static constexpr int kQuantizedChannels = Row::kQuantizedChunks * kChunkChannels;

 public:
  __device__ __forceinline__ ChannelSums(ShortStorage<Shape>& shared, const Seat& seat)
      : shared_(shared), seat_(seat), first_channel_(seat.warp * kWarpChannels) {}

  __device__ __forceinline__ void add(const std::byte* stage, int keys) {
    rescale();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half * kHalfTileKeys == keys) break;
      const SharedAddress rows = shared_address(stage) + half * kHalfTileKeys * Row::kStride;
      if (is_plain()) {
        add_half<Row::kPlainType>(Row::kGroups, half, [&](int slab) { return plain_values(rows, slab); });
      } else {
        add_half<DType::kFloat16>(first_channel_ / (Row::kGroupChunks * kChunkChannels), half,
                                  [&](int slab) { return widened_values(rows, slab); });
      }
    }
  }

  __device__ __forceinline__ void store() const {
    const int lane_channel = first_channel_ + (is_plain() ? traded_channel(seat_) : 2 * seat_.row());
#pragma unroll
    for (int i = 0; i < Shape::kSums / 2; ++i) {
      const Destination line = shared_.destinations[i / 2 * 8 + seat_.column() + i % 2];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const float* entry = sums_[slab] + i / 2 * 4 + i % 2;
        const float2 pair = adjacent_channels(entry[0] * line.factor, entry[2] * line.factor);
        store_pair<DType::kFloat32>(line, lane_channel, slab * 16, pair);
      }
    }
  }

 private:
  __device__ __forceinline__ bool is_plain() const {
    return Shape::kPlainValues && first_channel_ >= kQuantizedChannels;
  }

  // Plain values leave a thread with channels 8 apart, so neighbouring rows trade one.
  __device__ __forceinline__ float2 adjacent_channels(float upper, float lower) const {
    return is_plain() ? trade_with_next_row(seat_, upper, lower) : float2{upper, lower};
  }

  __device__ __forceinline__ void rescale() {
#pragma unroll
    for (int i = 0; i < Shape::kSums; ++i) {
      const float2 factors = line_pair(shared_.sum_factors, seat_, i / 4);
#pragma unroll
      for (auto& slab : sums_) slab[i] *= i % 2 == 0 ? factors.x : factors.y;
    }
  }

  template <DType kType, class ValuesOf>
  __device__ __forceinline__ void add_half(int weight_set, int half, const ValuesOf& values_of) {
    Columns weights[kLineBlocks];
#pragma unroll
    for (int block = 0; block < kLineBlocks; ++block)
      weights[block] = load_columns(shared_.weights[weight_set], block, half, seat_.lane);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Fragments values = values_of(slab);
#pragma unroll
      for (int block = 0; block < kLineBlocks; ++block)
        add_product<kType>(sums_[slab] + 4 * block, values, weights[block]);
    }
  }

  // Transposing bytes two at a time gives a thread two adjacent channels of two keys. They serve as rows r and r + 8.
  __device__ __forceinline__ Fragments widened_values(SharedAddress rows, int slab) const {
    ByteBlocks bytes;
    ptx::ldmatrix_x4_trans(bytes.blocks,
                           rows + seat_.lane * Row::kStride + Row::kQuantizedOffset + first_channel_ + slab * 16);
    Fragments values;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      uint32_t* pair = &values.blocks[block / 2][block % 2 * 2];
      Arch::widen_interleaved(bytes.blocks[block], 0, pair[0], pair[1]);
    }
    return values;
  }

  __device__ __forceinline__ Fragments plain_values(SharedAddress rows, int slab) const {
    const int channel = first_channel_ - kQuantizedChannels + slab * 16 + seat_.lane / 8 % 2 * 8;
    const int key = seat_.lane / 16 * 8 + seat_.lane % 8;
    Fragments values;
#pragma unroll
    for (int step = 0; step < 2; ++step)
      ptx::ldmatrix_x4_trans(values.blocks[step],
                             rows + (16 * step + key) * Row::kStride + Row::kPlainOffset + channel * 2);
    return values;
  }

  ShortStorage<Shape>& shared_;
  const Seat& seat_;
  const int first_channel_;
  float sums_[kSlabs][Shape::kSums] = {};
};

}  // namespace sparsemla::gpu::sm90::short_parts
