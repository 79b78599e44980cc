// The summers hold the output and add values^T x weights^T for each tile. Each of two squads has four chunks of the
// channels, and each warp of a squad 16 channels of every chunk.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/storage.cuh"
#include "backends/cuda/common/mma.cuh"
#include "backends/cuda/common/pairs.cuh"

namespace sparsemla::gpu::attention {

inline constexpr int kSquadChunks = 4;

// The first kQuantizedChunks of the squad's chunks are e4m3.
template <class Config, int kQuantizedChunks>
class Summer {
  using Arch = typename Config::Arch;
  using Row = typename Config::Row;

 public:
  __device__ __forceinline__ Summer(const Params& params, Storage<Config>& shared, const Seat& seat)
      : params_(params), shared_(shared), seat_(seat) {}

  __device__ __forceinline__ void run() {
    RingPosition key_position;
    clear();
    for (RingPosition position;; position.advance(kWeightStages)) {
      shared_.weight_ring.await_filled(position);
      Message<Config>& message = shared_.messages[position.stage];
      const uint32_t steps = __shfl_sync(kAllLanes, message.steps, 0);
      if ((steps & kStop) != 0) return;
      if ((steps & kRescale) != 0) rescale(message.factors);
      if ((steps & kAddTile) != 0) {
        add_tile(shared_address(shared_.key_stage(params_, key_position.stage)),
                 shared_address(shared_.weights[position.stage]), message, shared_.key_ring.freed[key_position.stage]);
      } else if ((steps & kFreeKeys) != 0) {
        shared_.key_ring.freed[key_position.stage].arrive_for_warp();
      }
      if ((steps & kFreeKeys) != 0) key_position.advance(params_.key_stages);
      if ((steps & kStoreResult) != 0) {
        store_result(message);
        clear();
      }
      shared_.weight_ring.freed[position.stage].arrive_for_warp();
    }
  }

 private:
  __device__ __forceinline__ int first_chunk() const { return seat_.warp / Config::kSquadWarps * kSquadChunks; }
  __device__ __forceinline__ int first_channel() const {
    return first_chunk() * kChunkChannels + seat_.warp % Config::kSquadWarps * 16;
  }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (auto& chunk : sums_) {
#pragma unroll
      for (float& sum : chunk) sum = 0.0F;
    }
  }

  __device__ __forceinline__ void rescale(float* factors) {
#pragma unroll
    for (int i = 0; i < Config::kSums; ++i) {
      const float2 factor = line_pair(factors, seat_, i / 4);
#pragma unroll
      for (auto& chunk : sums_) chunk[i] *= i % 2 == 0 ? factor.x : factor.y;
    }
  }

  // The keys are freed as soon as they are in registers, before the last product ends.
  __device__ __forceinline__ void add_tile(SharedAddress tile, SharedAddress weights, const Message<Config>& message,
                                           PhaseBarrier& keys_freed) {
#pragma unroll
    for (int keys = 0; keys < Config::kTileKeys; keys += 32) {
      uint4 scales{};
#pragma unroll
      for (int chunk = 0; chunk < kSquadChunks; ++chunk) {
        Fragments values;
        if (chunk < kQuantizedChunks) {
          if (Row::kGroupScales && chunk % Row::kGroupChunks == 0) {
            const int group = first_chunk() / Row::kGroupChunks + chunk / Row::kGroupChunks;
            scales = *reinterpret_cast<const uint4*>(&message.group_scales[group][seat_.lane % 4][keys / 4]);
          }
          load_quantized(values, tile + keys * Row::kStride, chunk, scales);
          Arch::template add_products<DType::kFloat16>(sums_[chunk], values, weights, 2 * keys);
        } else {
          load_plain(values, tile + keys * Row::kStride, chunk);
          Arch::template add_products<Row::kPlainType>(
              sums_[chunk], values, weights, 2 * keys + (Config::kQuantizedValues ? Config::kOperandBytes : 0));
        }
      }
    }
    keys_freed.arrive_for_warp();
#pragma unroll
    for (auto& chunk : sums_) Arch::finish_products(chunk);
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
  __device__ __forceinline__ float2 channel_pair(int chunk, int entry) const {
    const float upper = sums_[chunk][entry];
    const float lower = sums_[chunk][entry + 2];
    if (chunk < kQuantizedChunks) return {upper, lower};
    const bool odd = seat_.row() % 2 != 0;
    const float traded = __shfl_xor_sync(kAllLanes, odd ? upper : lower, 4);
    return odd ? float2{traded, lower} : float2{upper, traded};
  }

  __device__ __forceinline__ int pair_channel(int chunk) const {
    const int in_warp = chunk < kQuantizedChunks ? 2 * seat_.row() : seat_.row() + seat_.row() % 2 * 7;
    return first_channel() + chunk * kChunkChannels + in_warp;
  }

  __device__ __forceinline__ void store_result(const Message<Config>& message) const {
    const AttentionProblem& problem = params_.problem;
    if (message.slot != kNoSlot) {
      store_lines(
          message.lines,
          [&](int line) {
            return params_.partials.values + params_.partials.line(message.slot, line) * kValueChannels;
          },
          [](float* to, float2 pair) { *reinterpret_cast<float2*>(to) = pair; });
      return;
    }
    store_lines(
        message.lines,
        [&](int line) {
          return problem.out.row(message.first_row + params_.heads.quotient(line), params_.heads.remainder(line));
        },
        [&](uint16_t* to, float2 pair) {
          *reinterpret_cast<uint32_t*>(to) = pack_pair(problem.dtype, pair.x, pair.y);
        });
  }

  template <class Locate, class Store>
  __device__ __forceinline__ void store_lines(int lines, const Locate& locate, const Store& store) const {
#pragma unroll
    for (int i = 0; i < Config::kSums / 2; ++i) {
      const int line = seat_.first_line + i / 2 * 8 + seat_.column() + i % 2;
      auto* channels = locate(line);
#pragma unroll
      for (int chunk = 0; chunk < kSquadChunks; ++chunk) {
        const float2 pair = channel_pair(chunk, i / 2 * 4 + i % 2);
        if (line < lines) store(channels + pair_channel(chunk), pair);
      }
    }
  }

  const Params& params_;
  Storage<Config>& shared_;
  const Seat seat_;
  float sums_[kSquadChunks][Config::kSums];
};

// The squads run the same code unless the values change type part of the way along a row.
template <class Config>
__device__ __forceinline__ void run_summer(const Params& params, Storage<Config>& shared, const Seat& seat) {
  constexpr int kFirst = min_of(Config::Row::kQuantizedChunks, kSquadChunks);
  constexpr int kSecond = min_of(Config::Row::kQuantizedChunks - kFirst, kSquadChunks);
  if (kFirst == kSecond || seat.warp < Config::kSquadWarps) {
    Summer<Config, kFirst>(params, shared, seat).run();
  } else {
    Summer<Config, kSecond>(params, shared, seat).run();
  }
}

}  // namespace sparsemla::gpu::attention
