// One squad's half of the output, to which each tile adds values^T x weights^T. A *slab* is the channels of one
// product, of which each warp has 16.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/storage.cuh"
#include "backends/cuda/common/mma.cuh"
#include "backends/cuda/common/pairs.cuh"

namespace sparsemla::gpu::attention {

template <class Config>
class ValueSums {
  using Arch = typename Config::Arch;
  using Row = typename Config::Row;
  static constexpr int kSlabChannels = 16 * Config::kSquadWarps;
  static constexpr int kSlabs = kValueChannels / kSquads / kSlabChannels;
  static constexpr int kQuantizedSlabs = Row::kQuantizedChunks * kChunkChannels / kSlabChannels;  // Of both squads.
  static constexpr int kGroupSlabs = Row::kGroupChunks * kChunkChannels / kSlabChannels;

 public:
  struct Tile {
    SharedAddress rows;
    SharedAddress weights;
    const GroupScales<Config>& scales;
  };

  __device__ __forceinline__ explicit ValueSums(const Seat& seat) : seat_(seat) {
#pragma unroll
    for (auto& slab : sums_) {
#pragma unroll
      for (float& sum : slab) sum = 0.0F;
    }
  }

  __device__ __forceinline__ void rescale(float* factors) {
#pragma unroll
    for (int i = 0; i < Config::kSums; ++i) {
      const float2 factor = line_pair(factors, seat_, i / 4);
#pragma unroll
      for (auto& slab : sums_) slab[i] *= i % 2 == 0 ? factor.x : factor.y;
    }
  }

  // Products cannot stay in flight across a branch, so the slabs whose type depends on the squad go apart.
  __device__ __forceinline__ void add(const Tile& tile) {
    if constexpr (kFirstMixed < kEndOfMixed) {
      if (seat_.squad == 0) {
        add_quantized<kFirstMixed, kEndOfMixed>(tile);
        finish_adding();
      } else {
        add_plain<kFirstMixed, kEndOfMixed>(tile);
        finish_adding();
      }
    }
    if constexpr (kFirstMixed > 0) add_quantized<0, kFirstMixed>(tile);
    if constexpr (kEndOfMixed < kSlabs) add_plain<kEndOfMixed, kSlabs>(tile);
  }

  __device__ __forceinline__ void finish_adding() {
#pragma unroll
    for (auto& slab : sums_) Arch::finish_products(slab);
  }

  template <DType kType>
  __device__ __forceinline__ void store(const Destination* destinations) const {
    constexpr int kBytes = kType == DType::kFloat32 ? 4 : 2;
#pragma unroll
    for (int i = 0; i < Config::kSums / 2; ++i) {
      const Destination line = destinations[i / 2 * 8 + seat_.column() + i % 2];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const float2 pair = channel_pair(slab, i / 2 * 4 + i % 2, line.factor);
        std::byte* to = line.channels + (first_channel() + pair_channel(slab)) * kBytes + slab * kSlabChannels * kBytes;
        if (line.channels == nullptr) continue;
        if constexpr (kType == DType::kFloat32) {
          __stwb(reinterpret_cast<float2*>(to), pair);
        } else {
          __stwb(reinterpret_cast<uint32_t*>(to), pack_pair<kType>(pair.x, pair.y));
        }
      }
    }
  }

 private:
  // Slabs below the first of these are e4m3 for both squads, and those from the second on are plain for both.
  static constexpr int kFirstMixed = clamp_to(kQuantizedSlabs - kSlabs, 0, kSlabs);
  static constexpr int kEndOfMixed = min_of(kQuantizedSlabs, kSlabs);

  __device__ __forceinline__ bool is_quantized(int slab) const {
    return slab < kFirstMixed || (slab < kEndOfMixed && seat_.squad == 0);
  }

  __device__ __forceinline__ int first_channel() const {
    return seat_.squad * kSlabs * kSlabChannels + seat_.warp * 16;
  }

  // A step is 32 keys of one slab. Each step's bytes are read while the one before it is widened.
  template <int kBegin, int kEnd>
  __device__ __forceinline__ void add_quantized(const Tile& tile) {
    constexpr int kCount = kEnd - kBegin;
    constexpr int kSteps = kCount * Config::kTileKeys / 32;
    const SharedAddress lane_row = tile.rows + seat_.lane * Row::kStride + Row::kQuantizedOffset + first_channel();
    uint32_t bytes[4];
    const auto read = [&](int step) {
      load_blocks_transposed(bytes,
                             lane_row + step / kCount * 32 * Row::kStride + (kBegin + step % kCount) * kSlabChannels);
    };
    read(0);
    uint4 scales{};
    auto weights = Arch::template columns_at<Config::kLines>(tile.weights, 0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int keys = step / kCount * 32;
      const int slab = kBegin + step % kCount;
      if (slab == kBegin && keys > 0) weights = Arch::template columns_at<Config::kLines>(tile.weights, 2 * keys);
      if (Row::kGroupScales && (slab == kBegin || slab % kGroupSlabs == 0)) {
        const int group = seat_.squad * (kSlabs / kGroupSlabs) + slab / kGroupSlabs;
        scales = *reinterpret_cast<const uint4*>(&tile.scales.halves[group][seat_.lane % 4][keys / 4]);
      }
      // Transposing bytes two at a time gives a thread two adjacent channels of two keys. They serve as rows r and
      // r + 8.
      Fragments values;
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        uint32_t* pair = &values[block / 2][block % 2 * 2];
        Arch::widen_interleaved(bytes[block], pair[0], pair[1]);
      }
      if (step + 1 < kSteps) read(step + 1);
      if constexpr (Row::kGroupScales) scale(values, scales);
      Arch::template add_products<DType::kFloat16>(sums_[slab], values, weights);
    }
  }

  __device__ __forceinline__ static void scale(Fragments& values, uint4 scales) {
    const uint32_t block_scales[4] = {scales.x, scales.y, scales.z, scales.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint32_t& pair = values[i / 4][i % 4];
      pair = multiply_pairs<DType::kFloat16>(pair, block_scales[i / 2]);
    }
  }

  template <int kBegin, int kEnd>
  __device__ __forceinline__ void add_plain(const Tile& tile) {
    constexpr int kOperand = Config::kQuantizedValues ? Config::kOperandBytes : 0;
    const int channel = first_channel() - kQuantizedSlabs * kSlabChannels + seat_.lane / 8 % 2 * 8;
    const SharedAddress lane_row =
        tile.rows + (seat_.lane / 16 * 8 + seat_.lane % 8) * Row::kStride + Row::kPlainOffset + channel * 2;
#pragma unroll
    for (int keys = 0; keys < Config::kTileKeys; keys += 32) {
      const auto weights = Arch::template columns_at<Config::kLines>(tile.weights, kOperand + 2 * keys);
#pragma unroll
      for (int slab = kBegin; slab < kEnd; ++slab) {
        Fragments values;
        load_blocks_transposed(values[0], lane_row + keys * Row::kStride + slab * kSlabChannels * 2);
        load_blocks_transposed(values[1], lane_row + (keys + 16) * Row::kStride + slab * kSlabChannels * 2);
        Arch::template add_products<Row::kPlainType>(sums_[slab], values, weights);
      }
    }
  }

  // Two adjacent channels of one line, from the channel that `pair_channel` gives. `entry` is that of the upper row.
  __device__ __forceinline__ float2 channel_pair(int slab, int entry, float factor) const {
    const float upper = sums_[slab][entry] * factor;
    const float lower = sums_[slab][entry + 2] * factor;
    if (is_quantized(slab)) return {upper, lower};
    const bool odd = seat_.row() % 2 != 0;
    const float traded = __shfl_xor_sync(kAllLanes, odd ? upper : lower, 4);
    return odd ? float2{traded, lower} : float2{upper, traded};
  }

  __device__ __forceinline__ int pair_channel(int slab) const {
    return is_quantized(slab) ? 2 * seat_.row() : seat_.row() + seat_.row() % 2 * 7;
  }

  const Seat& seat_;
  float sums_[kSlabs][Config::kSums];
};

}  // namespace sparsemla::gpu::attention
