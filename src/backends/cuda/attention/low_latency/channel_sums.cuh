// A tile's third step: a warp adds values^T x probs^T to its 32 channels of every Q row, in two *M tiles* of 16.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/channel_pairs.cuh"
#include "backends/cuda/attention/low_latency/storage.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace sparsemla::gpu::sm90::low_latency {

template <class Shape>
class PvMma {
  using Row = typename Shape::Row;
  static constexpr int kQRowBlocks = Shape::kQRows / 8;
  static constexpr int kWarpChannels = kMlaHead.value_width / kWarps;
  static constexpr int kMTiles = kWarpChannels / 16;
  static constexpr int kQuantizedChannels = Row::kQuantizedChunks * kChunkChannels;

 public:
  __device__ __forceinline__ PvMma(Storage<Shape>& shared, const ThreadCoord& coord)
      : shared_(shared), coord_(coord), first_channel_(coord.warp * kWarpChannels) {}

  __device__ __forceinline__ void add(const std::byte* stage, int keys) {
    rescale();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half * kHalfTileKeys == keys) break;
      const SharedAddress rows = shared_address(stage) + half * kHalfTileKeys * Row::kStride;
      if (is_plain()) {
        add_half<Row::kPlainType>(Row::kGroups, half, [&](int m_tile) { return plain_values(rows, m_tile); });
      } else {
        add_half<DType::kFloat16>(first_channel_ / (Row::kGroupChunks * kChunkChannels), half,
                                  [&](int m_tile) { return upconverted_values(rows, m_tile); });
      }
    }
  }

  __device__ __forceinline__ void store() const {
    const int lane_channel = first_channel_ + (is_plain() ? traded_channel(coord_) : 2 * coord_.row());
#pragma unroll
    for (int i = 0; i < Shape::kAccs / 2; ++i) {
      const OutputRow q_row = shared_.output_rows[i / 2 * 8 + coord_.column() + i % 2];
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        const float* entry = acc_[m_tile] + i / 2 * 4 + i % 2;
        const float2 pair = adjacent_channels(entry[0] * q_row.factor, entry[2] * q_row.factor);
        store_pair<DType::kFloat32>(q_row, lane_channel, m_tile * 16, pair);
      }
    }
  }

 private:
  __device__ __forceinline__ bool is_plain() const {
    return Shape::kPlainValues && first_channel_ >= kQuantizedChannels;
  }

  // Plain values leave a thread with channels 8 apart, so neighbouring rows trade one.
  __device__ __forceinline__ float2 adjacent_channels(float upper, float lower) const {
    return is_plain() ? trade_with_next_row(coord_, upper, lower) : float2{upper, lower};
  }

  __device__ __forceinline__ void rescale() {
#pragma unroll
    for (int i = 0; i < Shape::kAccs; ++i) {
      const float2 factors = q_row_pair(shared_.acc_factors, coord_, i / 4);
#pragma unroll
      for (auto& m_tile : acc_) m_tile[i] *= i % 2 == 0 ? factors.x : factors.y;
    }
  }

  template <DType kType, class ValuesOf>
  __device__ __forceinline__ void add_half(int prob_set, int half, const ValuesOf& values_of) {
    FragmentB probs[kQRowBlocks];
#pragma unroll
    for (int block = 0; block < kQRowBlocks; ++block)
      probs[block] = load_fragment_b(shared_.probs[prob_set], block, half, coord_.lane);
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      const FragmentA values = values_of(m_tile);
#pragma unroll
      for (int block = 0; block < kQRowBlocks; ++block)
        mma_32_deep<kType>(acc_[m_tile] + 4 * block, values, probs[block]);
    }
  }

  // Transposing bytes two at a time gives a thread two adjacent channels of two keys. They serve as rows r and r + 8.
  __device__ __forceinline__ FragmentA upconverted_values(SharedAddress rows, int m_tile) const {
    ByteBlocks bytes;
    ptx::ldmatrix_x4_trans(bytes.blocks,
                           rows + coord_.lane * Row::kStride + Row::kQuantizedOffset + first_channel_ + m_tile * 16);
    FragmentA values;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      uint32_t* pair = &values.blocks[block / 2][block % 2 * 2];
      Traits::upconvert_interleaved(bytes.blocks[block], 0, pair[0], pair[1]);
    }
    return values;
  }

  __device__ __forceinline__ FragmentA plain_values(SharedAddress rows, int m_tile) const {
    const int channel = first_channel_ - kQuantizedChannels + m_tile * 16 + coord_.lane / 8 % 2 * 8;
    const int key = coord_.lane / 16 * 8 + coord_.lane % 8;
    FragmentA values;
#pragma unroll
    for (int step = 0; step < 2; ++step)
      ptx::ldmatrix_x4_trans(values.blocks[step],
                             rows + (16 * step + key) * Row::kStride + Row::kPlainOffset + channel * 2);
    return values;
  }

  Storage<Shape>& shared_;
  const ThreadCoord& coord_;
  const int first_channel_;
  float acc_[kMTiles][Shape::kAccs] = {};
};

}  // namespace sparsemla::gpu::sm90::low_latency
