// The summers hold the output and add values^T x weights^T for each tile. One or two squads share the chunks of
// the channels, and each warp of a squad has 16 channels of every chunk.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/storage.cuh"
#include "backends/cuda/common/mma.cuh"
#include "backends/cuda/common/pairs.cuh"

namespace sparsemla::gpu::attention {

template <class Config>
class Summer {
  using Arch = typename Config::Arch;
  using Row = typename Config::Row;
  static constexpr bool kCrowded = Config::kLines == 64;  // Short of registers.
  static constexpr int kSquadChunks = Config::kValueChunks / Arch::kSquads;

 public:
  __device__ __forceinline__ Summer(const Params& params, Storage<Config>& shared, const Seat& seat)
      : params_(params), shared_(shared), seat_(seat) {}

  __device__ __forceinline__ void run() {
    for (uint32_t steps = await_steps(); steps != kStop; steps = await_steps()) {
      clear();
      for (; (steps & kAddTile) != 0; steps = await_steps()) {
        if ((steps & kRescale) != 0) rescale();
        add_tile({shared_address(shared_.key_stage(params_, key_position_.stage)),
                  shared_address(shared_.weights[position_.stage]), message()});
        // The values are in registers by now, so their stage need not wait for the last products.
        free_keys();
        finish_products();
        free_message();
      }
      store_result(message());
      free_message();
    }
  }

 private:
  struct Tile {
    SharedAddress rows;
    SharedAddress weights;
    const Message<Config>& message;
  };

  __device__ __forceinline__ Message<Config>& message() const { return shared_.messages[position_.stage]; }

  __device__ __forceinline__ uint32_t await_steps() {
    while (true) {
      shared_.weight_ring.await_filled(position_);
      const uint32_t steps = __shfl_sync(kAllLanes, message().steps, 0);
      if (steps != kSkipTile) return steps;
      free_keys();
      free_message();
    }
  }

  __device__ __forceinline__ void free_message() {
    shared_.weight_ring.freed[position_.stage].arrive_for_warp();
    position_.advance(Config::kWeightStages);
  }

  __device__ __forceinline__ void free_keys() {
    shared_.key_ring.freed[key_position_.stage].arrive_for_warp();
    key_position_.advance(params_.key_stages);
  }

  __device__ __forceinline__ int first_chunk() const { return seat_.warp / Config::kSquadWarps * kSquadChunks; }
  __device__ __forceinline__ int first_channel() const {
    return first_chunk() * kChunkChannels + seat_.warp % Config::kSquadWarps * 16;
  }

  // Chunks below the first of these are e4m3 for both squads, and those from the second on are plain for both.
  static constexpr int kFirstMixed =
      clamp_to(Row::kQuantizedChunks + kSquadChunks - Config::kValueChunks, 0, kSquadChunks);
  static constexpr int kEndOfMixed = min_of(Row::kQuantizedChunks, kSquadChunks);

  __device__ __forceinline__ bool is_quantized(int chunk) const {
    return chunk < kFirstMixed || (chunk < kEndOfMixed && first_chunk() == 0);
  }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (auto& chunk : sums_) {
#pragma unroll
      for (float& sum : chunk) sum = 0.0F;
    }
  }

  __device__ __forceinline__ void rescale() {
#pragma unroll
    for (int i = 0; i < Config::kSums; ++i) {
      const float2 factor = line_pair(message().factors, seat_, i / 4);
#pragma unroll
      for (auto& chunk : sums_) chunk[i] *= i % 2 == 0 ? factor.x : factor.y;
    }
  }

  // Products cannot stay in flight across a branch, so the chunks whose type depends on the squad go apart.
  __device__ __forceinline__ void add_tile(const Tile& tile) {
    if constexpr (kFirstMixed < kEndOfMixed) {
      if (first_chunk() == 0) {
        add_chunks<kFirstMixed, kEndOfMixed, true>(tile);
        finish_products();
      } else {
        add_chunks<kFirstMixed, kEndOfMixed, false>(tile);
        finish_products();
      }
    }
    if constexpr (kFirstMixed > 0) add_chunks<0, kFirstMixed, true>(tile);
    if constexpr (kEndOfMixed < kSquadChunks) add_chunks<kEndOfMixed, kSquadChunks, false>(tile);
  }

  __device__ __forceinline__ void finish_products() {
#pragma unroll
    for (auto& chunk : sums_) Arch::finish_products(chunk);
  }

  template <int kBegin, int kEnd, bool kQuantized>
  __device__ __forceinline__ void add_chunks(const Tile& tile) {
#pragma unroll
    for (int keys = 0; keys < Config::kTileKeys; keys += 32) {
      constexpr int kOperand = !kQuantized && Config::kQuantizedValues ? Config::kOperandBytes : 0;
      const auto weights = Arch::template columns_at<Config::kLines>(tile.weights, kOperand + 2 * keys);
      uint4 scales{};
#pragma unroll
      for (int chunk = kBegin; chunk < kEnd; ++chunk) {
        Fragments values;
        if constexpr (kQuantized) {
          if (Row::kGroupScales && (chunk == kBegin || chunk % Row::kGroupChunks == 0)) {
            const int group = first_chunk() / Row::kGroupChunks + chunk / Row::kGroupChunks;
            scales = *reinterpret_cast<const uint4*>(&tile.message.group_scales[group][seat_.lane % 4][keys / 4]);
          }
          load_quantized(values, tile.rows + keys * Row::kStride, chunk, scales);
          Arch::template add_products<DType::kFloat16, kCrowded>(sums_[chunk], values, weights);
        } else {
          load_plain(values, tile.rows + keys * Row::kStride, chunk);
          Arch::template add_products<Row::kPlainType, kCrowded>(sums_[chunk], values, weights);
        }
      }
    }
  }

  // Transposing bytes two at a time gives a thread two adjacent channels of two keys. They serve as rows r and r + 8.
  __device__ __forceinline__ void load_quantized(Fragments& values, SharedAddress rows, int chunk, uint4 scales) const {
    uint32_t bytes[4];
    load_blocks_transposed(
        bytes, rows + seat_.lane * Row::kStride + Row::kQuantizedOffset + first_channel() + chunk * kChunkChannels);
    const uint32_t block_scales[4] = {scales.x, scales.y, scales.z, scales.w};
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      uint32_t* pair = &values[block / 2][block % 2 * 2];
      Arch::widen_interleaved(bytes[block], pair[0], pair[1]);
      if constexpr (Row::kGroupScales) {
        pair[0] = multiply_pairs<DType::kFloat16>(pair[0], block_scales[block]);
        pair[1] = multiply_pairs<DType::kFloat16>(pair[1], block_scales[block]);
      }
    }
  }

  __device__ __forceinline__ void load_plain(Fragments& values, SharedAddress rows, int chunk) const {
    const int channel = first_channel() + (chunk - Row::kQuantizedChunks) * kChunkChannels + seat_.lane / 8 % 2 * 8;
    const SharedAddress lane_row =
        rows + (seat_.lane / 16 * 8 + seat_.lane % 8) * Row::kStride + Row::kPlainOffset + channel * 2;
    load_blocks_transposed(values[0], lane_row);
    load_blocks_transposed(values[1], lane_row + 16 * Row::kStride);
  }

  // Two adjacent channels of one line, from the channel that `pair_channel` gives. `entry` is that of the upper row.
  __device__ __forceinline__ float2 channel_pair(int chunk, int entry, float factor) const {
    const float upper = sums_[chunk][entry] * factor;
    const float lower = sums_[chunk][entry + 2] * factor;
    if (is_quantized(chunk)) return {upper, lower};
    const bool odd = seat_.row() % 2 != 0;
    const float traded = __shfl_xor_sync(kAllLanes, odd ? upper : lower, 4);
    return odd ? float2{traded, lower} : float2{upper, traded};
  }

  __device__ __forceinline__ int pair_channel(int chunk) const {
    return is_quantized(chunk) ? 2 * seat_.row() : seat_.row() + seat_.row() % 2 * 7;
  }

  __device__ __forceinline__ void store_result(const Message<Config>& message) const {
    const AttentionProblem& problem = params_.problem;
    const int32_t slot = message.slot;
    const int32_t first_row = message.first_row;
    if (slot != kNoSlot) {
      store_lines(
          message.lines,
          [&](int line) { return params_.partials.values + params_.partials.line(slot, line) * kValueChannels; },
          [](float* to, float2 pair) { *reinterpret_cast<float2*>(to) = pair; });
      return;
    }
    store_lines(
        message.lines,
        [&](int line) {
          return problem.out.row(first_row + params_.heads.quotient(line), params_.heads.remainder(line));
        },
        [&](uint16_t* to, float2 pair) {
          *reinterpret_cast<uint32_t*>(to) = pack_pair(problem.dtype, pair.x, pair.y);
        });
  }

  template <class Locate, class Store>
  __device__ __forceinline__ void store_lines(const int32_t (&lines)[2], const Locate& locate,
                                              const Store& store) const {
    const int first = lines[0] + seat_.column();
    const int end = lines[1];
#pragma unroll
    for (int i = 0; i < Config::kSums / 2; ++i) {
      const int line = first + i / 2 * 8 + i % 2;
      const float factor = message().factors[i / 2 * 8 + seat_.column() + i % 2];
      auto* channels = locate(line) + first_channel();
#pragma unroll
      for (int chunk = 0; chunk < kSquadChunks; ++chunk) {
        const float2 pair = channel_pair(chunk, i / 2 * 4 + i % 2, factor);
        if (line < end) store(channels + pair_channel(chunk) + chunk * kChunkChannels, pair);
      }
      // Keeps the next lines' work from being hoisted into registers that are not there.
      if (kCrowded) __syncwarp();
    }
  }

  const Params& params_;
  Storage<Config>& shared_;
  const Seat seat_;
  RingPosition position_;
  RingPosition key_position_;
  float sums_[kSquadChunks][Config::kSums];
};

}  // namespace sparsemla::gpu::attention
