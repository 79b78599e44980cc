// One squad's half of the output, to which each tile adds values^T x weights^T. A *slab* is the channels of one
// product, of which each warp has 16.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/carry.cuh"
#include "backends/cuda/attention/general/channel_pairs.cuh"
#include "backends/cuda/attention/general/product_stream.cuh"
#include "backends/cuda/attention/general/storage.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/ptx/pairs.cuh"

namespace sparsemla::gpu::attention {

// Two adjacent channels of a line's sums, times its factor.
struct OutputPair {
  int number;  // Among the thread's.
  Destination line;
  int channel;
  int offset;
  float2 values;

  template <DType kType>
  __device__ __forceinline__ void store() const {
    store_pair<kType>(line, channel, offset, values);
  }
};

template <class Config>
class ValueSums {
  using Arch = typename Config::Arch;
  using Row = typename Config::Row;
  static constexpr int kSlabChannels = 16 * Config::kSquadWarps;
  static constexpr int kSlabs = kMlaHead.value_width / kAdderSquads / kSlabChannels;
  static constexpr int kQuantizedSlabs = Row::kQuantizedChunks * kChunkChannels / kSlabChannels;  // Of both squads.
  // Where it can, a warp takes one whole chunk, and so needs one scale a key. A product's warps must agree in type.
  static constexpr bool kAdjacent = 16 * kSlabs == kChunkChannels && !Config::kPlainValues;
  static constexpr int kSlabStep = kAdjacent ? 16 : kSlabChannels;
  static constexpr int kGroupSlabs = Row::kGroupChunks * kChunkChannels / kSlabChannels;

 public:
  struct Tile {
    SharedAddress rows[2];  // Those of each 32 keys.
    SharedAddress weights;
    const GroupScales<Config>& scales;
  };

  __device__ __forceinline__ explicit ValueSums(const Seat& seat) : seat_(seat) {}

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (auto& slab : sums_) {
#pragma unroll
      for (float& sum : slab) sum = 0.0F;
    }
  }

  __device__ __forceinline__ void rescale(const Params& params, const Carry<Config::kTileKeys>& carry, float* factors) {
    const Seat seat = with_pinned_lane(seat_);
    carry.template precede_rescale<kSlabs * Config::kSums>(params, kCarriedMasses, each_sum(), [&](unsigned i) {
      return factors[i % Config::kSums / 4 * 8 + seat.column() + i % 2];
    });
#pragma unroll
    for (int i = 0; i < Config::kSums; ++i) {
      const float2 factor = line_pair(factors, seat, i / 4);
#pragma unroll
      for (auto& slab : sums_) slab[i] *= i % 2 == 0 ? factor.x : factor.y;
    }
  }

  __device__ __forceinline__ void add_carry(const Params& params) {
    Carry<Config::kTileKeys>::template add_to<kSlabs * Config::kSums>(params, kCarriedMasses, each_sum());
  }

  // Products cannot stay in flight across a branch, so the slabs whose type depends on the squad go apart.
  // `before_products()` may still rescale the sums.
  template <class Before>
  __device__ __forceinline__ void add(const Tile& tile, const Before& before_products) {
    if constexpr (kFirstMixed > 0) {
      add_quantized<0, kFirstMixed>(tile, before_products);
    } else {
      before_products();
    }
    if constexpr (kFirstMixed < kEndOfMixed) {
      if (seat_.squad == 0) {
        add_quantized<kFirstMixed, kEndOfMixed>(tile, Nothing());
        finish_adding();
      } else {
        add_plain<kFirstMixed, kEndOfMixed>(tile);
        finish_adding();
      }
    }
    if constexpr (kEndOfMixed < kSlabs) add_plain<kEndOfMixed, kSlabs>(tile);
  }

  __device__ __forceinline__ void finish_adding() {
#pragma unroll
    for (auto& slab : sums_) Arch::finish_products(slab);
  }

  template <class Visit>
  __device__ __forceinline__ void visit_pairs(const Destination* destinations, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < Config::kSums / 2; ++i) {
      const Destination line = destinations[i / 2 * 8 + seat_.column() + i % 2];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        visit(OutputPair{i * kSlabs + slab, line, first_channel() + pair_channel(slab), slab * kSlabStep,
                         channel_pair(slab, i / 2 * 4 + i % 2, line.factor)});
      }
    }
  }

 private:
  // Slabs below the first of these are e4m3 for both squads, and those from the second on are plain for both.
  static constexpr int kFirstMixed = clamp_to(kQuantizedSlabs - kSlabs, 0, kSlabs);
  static constexpr int kEndOfMixed = min_of(kQuantizedSlabs, kSlabs);

  __device__ __forceinline__ auto each_sum() {
    return [this](int i) -> float& { return sums_[i / Config::kSums][i % Config::kSums]; };
  }

  __device__ __forceinline__ bool is_quantized(int slab) const {
    return slab < kFirstMixed || (slab < kEndOfMixed && seat_.squad == 0);
  }

  __device__ __forceinline__ int first_channel() const {
    return seat_.squad * kSlabs * kSlabChannels + seat_.warp * (kAdjacent ? 16 * kSlabs : 16);
  }

  // A step is 32 keys of one of slabs kBegin to kEnd. The slabs of the same keys follow each other.
  template <int kBegin, int kEnd>
  struct Steps {
    static constexpr int kCount = (kEnd - kBegin) * Config::kTileKeys / 32;
    __device__ static constexpr int first_key(int step) { return step / (kEnd - kBegin) * 32; }
    __device__ static constexpr int slab(int step) { return kBegin + step % (kEnd - kBegin); }
  };

  template <int kBegin, int kEnd, DType kType, Pace kPace, class Read, class Prepare, class Meanwhile = Nothing>
  __device__ __forceinline__ void add_slabs(SharedAddress weights, const Read& read, const Prepare& prepare,
                                            const Meanwhile& meanwhile = {}) {
    using Order = Steps<kBegin, kEnd>;
    decltype(Arch::template columns_at<Config::kLines>(weights, 0)) columns;
    stream_products<Config, Order::kCount, kPace>(
        [&](int step) { return read(Order::first_key(step), Order::slab(step)); },
        [&](int /*step*/, const auto& loaded) { return prepare(loaded); },
        [&](int step, const Fragments& values) {
          if (Order::slab(step) == kBegin)
            columns = Arch::template columns_at<Config::kLines>(weights, 2 * Order::first_key(step));
          Arch::template add_products<kType>(sums_[Order::slab(step)], values, columns);
        },
        meanwhile);
  }

  struct ScaledBytes {
    ByteBlocks bytes;
    uint32_t scales[4];  // For each block.
  };

  template <int kBegin, int kEnd, class Meanwhile>
  __device__ __forceinline__ void add_quantized(const Tile& tile, const Meanwhile& meanwhile) {
    const int lane_offset = seat_.lane * Row::kStride + Row::kQuantizedOffset + first_channel();
    ScaledBytes latest{};
    const auto read = [&](int first_key, int slab) {
      ptx::ldmatrix_x4_trans(latest.bytes.blocks, tile.rows[first_key / 32] + lane_offset + slab * kSlabStep);
      if (Row::kGroupScales && (slab == kBegin || (!kAdjacent && slab % kGroupSlabs == 0))) {
        const int group = kAdjacent ? first_channel() / (Row::kGroupChunks * kChunkChannels)
                                    : seat_.squad * (kSlabs / kGroupSlabs) + slab / kGroupSlabs;
        const auto words = *reinterpret_cast<const uint4*>(&tile.scales.halves[group][seat_.lane % 4][first_key / 4]);
        memcpy(latest.scales, &words, sizeof(words));
      }
      return latest;
    };
    Fragments values{};
    add_slabs<kBegin, kEnd, DType::kFloat16, Config::kValuePace>(
        tile.weights, read, [&](const ScaledBytes& loaded) { return values = widen(loaded, values.blocks[0][0]); },
        meanwhile);
  }

  // Transposing bytes two at a time gives a thread two adjacent channels of two keys. They serve as rows r and r + 8.
  __device__ __forceinline__ static Fragments widen(const ScaledBytes& loaded, uint32_t earlier) {
    Fragments values;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      uint32_t* pair = &values.blocks[block / 2][block % 2 * 2];
      Arch::widen_interleaved(loaded.bytes.blocks[block], earlier, pair[0], pair[1]);
      if constexpr (Row::kGroupScales) {
        pair[0] = ptx::multiply_pairs<DType::kFloat16>(pair[0], loaded.scales[block]);
        pair[1] = ptx::multiply_pairs<DType::kFloat16>(pair[1], loaded.scales[block]);
      }
    }
    return values;
  }

  template <int kBegin, int kEnd>
  __device__ __forceinline__ void add_plain(const Tile& tile) {
    const int channel = first_channel() - kQuantizedSlabs * kSlabChannels + seat_.lane / 8 % 2 * 8;
    const int lane_offset = (seat_.lane / 16 * 8 + seat_.lane % 8) * Row::kStride + Row::kPlainOffset + channel * 2;
    const auto read = [&](int first_key, int slab) {
      Fragments values;
      const SharedAddress lane_row = tile.rows[first_key / 32] + lane_offset + slab * kSlabChannels * 2;
      ptx::ldmatrix_x4_trans(values.blocks[0], lane_row);
      ptx::ldmatrix_x4_trans(values.blocks[1], lane_row + 16 * Row::kStride);
      return values;
    };
    const SharedAddress weights = tile.weights + (Config::kQuantizedValues ? Config::kOperandBytes : 0);
    add_slabs<kBegin, kEnd, Row::kPlainType, Config::kValuePace.plain()>(
        weights, read, [](const Fragments& values) { return values; });
  }

  // Two adjacent channels of one line, from the channel that `pair_channel` gives. `entry` is that of the upper row.
  __device__ __forceinline__ float2 channel_pair(int slab, int entry, float factor) const {
    const float upper = sums_[slab][entry] * factor;
    const float lower = sums_[slab][entry + 2] * factor;
    return is_quantized(slab) ? float2{upper, lower} : trade_with_next_row(seat_, upper, lower);
  }

  __device__ __forceinline__ int pair_channel(int slab) const {
    return is_quantized(slab) ? 2 * seat_.row() : traded_channel(seat_);
  }

  const Seat& seat_;
  float sums_[kSlabs][Config::kSums];
};

}  // namespace sparsemla::gpu::attention
