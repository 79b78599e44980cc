// A tile's first step: a warp multiplies a quarter of the channels of 16 keys by the queries, which it holds in
// registers. A quarter is two chunks of e4m3 and 16 of the plain channels.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/low_latency/storage.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace sparsemla::gpu::sm90::low_latency {

template <class Shape>
class QkMma {
  using Row = typename Shape::Row;
  static constexpr int kQRowBlocks = Shape::kQRows / 8;
  static constexpr int kChunks = 2;
  static_assert(Row::kQuantizedChunks <= kQuarters * kChunks && Row::kPlainChunks <= 1);

 public:
  // Once the queries are staged. The warps of one scheduler differ in their keys, so half a tile takes half as long.
  __device__ __forceinline__ QkMma(Storage<Shape>& shared, const ThreadCoord& coord)
      : shared_(shared),
        coord_(coord),
        quarter_(coord.warp % kQuarters),
        first_key_(coord.warp / kQuarters * kWarpKeys) {
#pragma unroll
    for (int step = 0; step < 2 * kChunks; ++step) {
#pragma unroll
      for (int block = 0; block < kQRowBlocks; ++block)
        queries_[step][block] = load_fragment_b(shared.queries[first_chunk() + step / 2], block, step % 2, coord.lane);
    }
  }

  __device__ __forceinline__ int first_key() const { return first_key_; }

  __device__ __forceinline__ void score(const std::byte* stage, bool two_term_queries) const {
    const std::byte* rows = stage + first_key_ * Row::kStride;
    const SharedAddress lane_row = shared_address(rows) + coord_.lane % 16 * Row::kStride + coord_.lane / 16 * 16;
    ByteBlocks bytes[2 * kChunks];
#pragma unroll
    for (int step = 0; step < 2 * kChunks; ++step)
      ptx::ldmatrix_x4(bytes[step].blocks,
                       lane_row + Row::kQuantizedOffset + first_chunk() * kChunkChannels + step * 32);

    float logits[Shape::kAccs] = {};
    if constexpr (Row::kPlainChunks > 0) {
      uint32_t keys[4];
      ptx::ldmatrix_x4(keys, lane_row + Row::kPlainOffset + quarter_ * 32);
      add_plain(logits, keys, shared_.queries[Row::kQuantizedChunks]);
      if (two_term_queries) add_plain(logits, keys, *shared_.second_terms());
    }
    constexpr int kGroupChunks = min_of(Row::kGroupChunks, kChunks);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += kGroupChunks) {
      if (Row::kQuantizedChunks < kQuarters * kChunks && first_chunk() + chunk >= Row::kQuantizedChunks) break;
      const int group = (first_chunk() + chunk) / Row::kGroupChunks;
      const float upper = group_scale(rows + coord_.row() * Row::kStride, group) * power_of_two(-Row::kAccShift);
      const float lower = group_scale(rows + (coord_.row() + 8) * Row::kStride, group) * power_of_two(-Row::kAccShift);
      float acc[Shape::kAccs] = {};
#pragma unroll
      for (int step = 2 * chunk; step < 2 * (chunk + kGroupChunks); ++step) add_quantized(acc, bytes[step], step);
#pragma unroll
      for (int i = 0; i < Shape::kAccs; ++i) logits[i] = fmaf(acc[i], i / 2 % 2 == 0 ? upper : lower, logits[i]);
    }
#pragma unroll
    for (int i = 0; i < Shape::kAccs; ++i) {
      const int q_row = i / 4 * 8 + coord_.column() + i % 2;
      shared_.quarter_logits[quarter_][q_row][first_key_ + coord_.row() + i / 2 % 2 * 8] = logits[i];
    }
  }

 private:
  __device__ __forceinline__ int first_chunk() const { return quarter_ * kChunks; }

  __device__ __forceinline__ static float group_scale(const std::byte* row, int group) {
    const std::byte* scales = row + Row::kScaleOffset;
    if constexpr (Row::kScaleType == ScaleType::kFloat32) return reinterpret_cast<const float*>(scales)[group];
    return __uint_as_float(static_cast<uint32_t>(scales[group]) << 23);
  }

  __device__ __forceinline__ void add_plain(float* acc, const uint32_t (&keys)[4],
                                            Operand<Shape::kQRows>& queries) const {
    const int q_row = (coord_.lane / 16 * 8 + coord_.lane % 8) % Shape::kQRows;
    uint32_t columns[4];
    ptx::ldmatrix_x4(columns, shared_address(&queries.piece(q_row, 2 * quarter_ + coord_.lane / 8 % 2)));
#pragma unroll
    for (int block = 0; block < kQRowBlocks; ++block)
      ptx::mma_m16n8k16<Row::kPlainType>(acc + 4 * block, keys, columns[2 * block], columns[2 * block + 1]);
  }

  __device__ __forceinline__ void add_quantized(float* acc, const ByteBlocks& bytes, int step) const {
    FragmentA keys;
#pragma unroll
    for (int block = 0; block < 4; ++block)
      Traits::upconvert(bytes.blocks[block], keys.blocks[block / 2][block % 2], keys.blocks[block / 2][block % 2 + 2]);
#pragma unroll
    for (int block = 0; block < kQRowBlocks; ++block)
      mma_32_deep<DType::kFloat16>(acc + 4 * block, keys, queries_[step][block]);
  }

  Storage<Shape>& shared_;
  const ThreadCoord coord_;
  const int quarter_;
  const int first_key_;
  FragmentB queries_[2 * kChunks][kQRowBlocks];
};

}  // namespace sparsemla::gpu::sm90::low_latency
