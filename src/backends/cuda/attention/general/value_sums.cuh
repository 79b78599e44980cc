// One role's half of the output, to which each tile adds values^T x probs^T. A *M tile* is the channels of one
// MMA, of which each warp has 16.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/carry.cuh"
#include "backends/cuda/attention/general/channel_pairs.cuh"
#include "backends/cuda/attention/general/product_stream.cuh"
#include "backends/cuda/attention/general/storage.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/ptx/pairs.cuh"

namespace sparsemla::gpu::attention {

// Two adjacent channels of a Q row's accumulators, times its factor.
struct OutputPair {
  int number;  // Among the thread's.
  OutputRow q_row;
  int channel;
  int offset;
  float2 values;

  template <DType kType>
  __device__ __forceinline__ void store() const {
    store_pair<kType>(q_row, channel, offset, values);
  }
};

template <class Config>
class PvMma {
  using Traits = typename Config::Traits;
  using Row = typename Config::Row;
  static constexpr int kMTileChannels = 16 * Config::kRoleWarps;
  static constexpr int kMTiles = kMlaHead.value_width / kPvConsumers / kMTileChannels;
  static constexpr int kQuantizedMTiles = Row::kQuantizedChunks * kChunkChannels / kMTileChannels;  // Of both squads.
  // Where it can, a warp takes one whole chunk, and so needs one scale a key. An MMA's warps must agree in type.
  static constexpr bool kAdjacent = 16 * kMTiles == kChunkChannels && !Config::kPlainValues;
  static constexpr int kMTileStep = kAdjacent ? 16 : kMTileChannels;
  static constexpr int kGroupMTiles = Row::kGroupChunks * kChunkChannels / kMTileChannels;

 public:
  struct Tile {
    SharedAddress rows[2];  // Those of each 32 keys.
    SharedAddress probs;
    const GroupScales<Config>& scales;
  };

  __device__ __forceinline__ explicit PvMma(const ThreadCoord& coord) : coord_(coord) {}

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (auto& m_tile : acc_) {
#pragma unroll
      for (float& sum : m_tile) sum = 0.0F;
    }
  }

  __device__ __forceinline__ void rescale(const Params& params, const TwoLevelAcc<Config::kTileKeys>& two_level,
                                          float* factors) {
    const ThreadCoord coord = with_pinned_lane(coord_);
    two_level.template precede_rescale<kMTiles * Config::kAccs>(params, kOuterRowSums, each_acc(), [&](unsigned i) {
      return factors[i % Config::kAccs / 4 * 8 + coord.column() + i % 2];
    });
#pragma unroll
    for (int i = 0; i < Config::kAccs; ++i) {
      const float2 factor = q_row_pair(factors, coord, i / 4);
#pragma unroll
      for (auto& m_tile : acc_) m_tile[i] *= i % 2 == 0 ? factor.x : factor.y;
    }
  }

  __device__ __forceinline__ void add_outer_acc(const Params& params) {
    TwoLevelAcc<Config::kTileKeys>::template add_to<kMTiles * Config::kAccs>(params, kOuterRowSums, each_acc());
  }

  // MMAs cannot stay in flight across a branch, so the M tiles whose type depends on the role go apart.
  // `before_mmas()` may still rescale the accumulators.
  template <class Before>
  __device__ __forceinline__ void add(const Tile& tile, const Before& before_mmas) {
    if constexpr (kFirstMixed > 0) {
      add_quantized<0, kFirstMixed>(tile, before_mmas);
    } else {
      before_mmas();
    }
    if constexpr (kFirstMixed < kEndOfMixed) {
      if (coord_.role == 0) {
        add_quantized<kFirstMixed, kEndOfMixed>(tile, Nothing());
        wait_mmas();
      } else {
        add_plain<kFirstMixed, kEndOfMixed>(tile);
        wait_mmas();
      }
    }
    if constexpr (kEndOfMixed < kMTiles) add_plain<kEndOfMixed, kMTiles>(tile);
  }

  __device__ __forceinline__ void wait_mmas() {
#pragma unroll
    for (auto& m_tile : acc_) Traits::wait_mmas(m_tile);
  }

  template <class Visit>
  __device__ __forceinline__ void visit_pairs(const OutputRow* output_rows, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < Config::kAccs / 2; ++i) {
      const OutputRow q_row = output_rows[i / 2 * 8 + coord_.column() + i % 2];
#pragma unroll
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        visit(OutputPair{i * kMTiles + m_tile, q_row, first_channel() + pair_channel(m_tile), m_tile * kMTileStep,
                         channel_pair(m_tile, i / 2 * 4 + i % 2, q_row.factor)});
      }
    }
  }

 private:
  // M tiles below the first of these are e4m3 for both squads, and those from the second on are plain for both.
  static constexpr int kFirstMixed = clamp_to(kQuantizedMTiles - kMTiles, 0, kMTiles);
  static constexpr int kEndOfMixed = min_of(kQuantizedMTiles, kMTiles);

  __device__ __forceinline__ auto each_acc() {
    return [this](int i) -> float& { return acc_[i / Config::kAccs][i % Config::kAccs]; };
  }

  __device__ __forceinline__ bool is_quantized(int m_tile) const {
    return m_tile < kFirstMixed || (m_tile < kEndOfMixed && coord_.role == 0);
  }

  __device__ __forceinline__ int first_channel() const {
    return coord_.role * kMTiles * kMTileChannels + coord_.warp * (kAdjacent ? 16 * kMTiles : 16);
  }

  // A step is 32 keys of one of M tiles kBegin to kEnd. The M tiles of the same keys follow each other.
  template <int kBegin, int kEnd>
  struct Steps {
    static constexpr int kCount = (kEnd - kBegin) * Config::kTileKeys / 32;
    __device__ static constexpr int first_key(int step) { return step / (kEnd - kBegin) * 32; }
    __device__ static constexpr int m_tile(int step) { return kBegin + step % (kEnd - kBegin); }
  };

  template <int kBegin, int kEnd, DType kType, MmaSchedule kSchedule, class Read, class Prepare,
            class Meanwhile = Nothing>
  __device__ __forceinline__ void add_m_tiles(SharedAddress probs, const Read& read, const Prepare& prepare,
                                              const Meanwhile& meanwhile = {}) {
    using Order = Steps<kBegin, kEnd>;
    decltype(Traits::template operand_b<Config::kQRows>(probs, 0)) columns;
    pipeline_mmas<Config, Order::kCount, kSchedule>(
        [&](int step) { return read(Order::first_key(step), Order::m_tile(step)); },
        [&](int /*step*/, const auto& loaded) { return prepare(loaded); },
        [&](int step, const FragmentA& values) {
          if (Order::m_tile(step) == kBegin)
            columns = Traits::template operand_b<Config::kQRows>(probs, 2 * Order::first_key(step));
          Traits::template mma<kType>(acc_[Order::m_tile(step)], values, columns);
        },
        meanwhile);
  }

  struct ScaledBytes {
    ByteBlocks bytes;
    uint32_t scales[4];  // For each CTA.
  };

  template <int kBegin, int kEnd, class Meanwhile>
  __device__ __forceinline__ void add_quantized(const Tile& tile, const Meanwhile& meanwhile) {
    const int lane_offset = coord_.lane * Row::kStride + Row::kQuantizedOffset + first_channel();
    ScaledBytes latest{};
    const auto read = [&](int first_key, int m_tile) {
      ptx::ldmatrix_x4_trans(latest.bytes.blocks, tile.rows[first_key / 32] + lane_offset + m_tile * kMTileStep);
      if (Row::kGroupScales && (m_tile == kBegin || (!kAdjacent && m_tile % kGroupMTiles == 0))) {
        const int group = kAdjacent ? first_channel() / (Row::kGroupChunks * kChunkChannels)
                                    : coord_.role * (kMTiles / kGroupMTiles) + m_tile / kGroupMTiles;
        const auto words = *reinterpret_cast<const uint4*>(&tile.scales.halves[group][coord_.lane % 4][first_key / 4]);
        memcpy(latest.scales, &words, sizeof(words));
      }
      return latest;
    };
    FragmentA values{};
    add_m_tiles<kBegin, kEnd, DType::kFloat16, Config::kPvSchedule>(
        tile.probs, read, [&](const ScaledBytes& loaded) { return values = upconvert(loaded, values.blocks[0][0]); },
        meanwhile);
  }

  // Transposing bytes two at a time gives a thread two adjacent channels of two keys. They serve as rows r and r + 8.
  __device__ __forceinline__ static FragmentA upconvert(const ScaledBytes& loaded, uint32_t earlier) {
    FragmentA values;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      uint32_t* pair = &values.blocks[block / 2][block % 2 * 2];
      Traits::upconvert_interleaved(loaded.bytes.blocks[block], earlier, pair[0], pair[1]);
      if constexpr (Row::kGroupScales) {
        pair[0] = ptx::multiply_pairs<DType::kFloat16>(pair[0], loaded.scales[block]);
        pair[1] = ptx::multiply_pairs<DType::kFloat16>(pair[1], loaded.scales[block]);
      }
    }
    return values;
  }

  template <int kBegin, int kEnd>
  __device__ __forceinline__ void add_plain(const Tile& tile) {
    const int channel = first_channel() - kQuantizedMTiles * kMTileChannels + coord_.lane / 8 % 2 * 8;
    const int lane_offset = (coord_.lane / 16 * 8 + coord_.lane % 8) * Row::kStride + Row::kPlainOffset + channel * 2;
    const auto read = [&](int first_key, int m_tile) {
      FragmentA values;
      const SharedAddress lane_row = tile.rows[first_key / 32] + lane_offset + m_tile * kMTileChannels * 2;
      ptx::ldmatrix_x4_trans(values.blocks[0], lane_row);
      ptx::ldmatrix_x4_trans(values.blocks[1], lane_row + 16 * Row::kStride);
      return values;
    };
    const SharedAddress probs = tile.probs + (Config::kQuantizedValues ? Config::kOperandBytes : 0);
    add_m_tiles<kBegin, kEnd, Row::kPlainType, Config::kPvSchedule.plain()>(
        probs, read, [](const FragmentA& values) { return values; });
  }

  // Two adjacent channels of one Q row, from the channel that `pair_channel` gives. `entry` is that of the upper row.
  __device__ __forceinline__ float2 channel_pair(int m_tile, int entry, float factor) const {
    const float upper = acc_[m_tile][entry] * factor;
    const float lower = acc_[m_tile][entry + 2] * factor;
    return is_quantized(m_tile) ? float2{upper, lower} : trade_with_next_row(coord_, upper, lower);
  }

  __device__ __forceinline__ int pair_channel(int m_tile) const {
    return is_quantized(m_tile) ? 2 * coord_.row() : traded_channel(coord_);
  }

  const ThreadCoord& coord_;
  float acc_[kMTiles][Config::kAccs];
};

}  // namespace sparsemla::gpu::attention
