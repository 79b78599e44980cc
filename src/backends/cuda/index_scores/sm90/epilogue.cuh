// The epilogue of a key tile: the weighted sum over heads, the keys' scales, and the stores of scores and block maxima.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/output.cuh"
#include "backends/cuda/index_scores/sm90/columns.h"
#include "backends/cuda/index_scores/sm90/storage.cuh"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/registers.cuh"

namespace sparsemla::gpu::index_scores::sm90 {

// A value for each of a lane's tokens and each of its two keys.
template <class Columns>
struct LaneValues {
  float of[Columns::kLaneTokens][2] = {};
};

// The weighted sum over heads of one lane's accumulators.
template <class Columns>
class HeadSums {
 public:
  // `weights` are those of the MMA's tokens, in shared memory. They are halved to make up for twice_relu. With
  // `all_nan` every sum is NaN.
  __device__ __forceinline__ HeadSums(const float* weights, bool all_nan) {
    const float half = all_nan ? kNaN : 0.5F;
    const float* own = weights + threadIdx.x % kQuadLanes * Columns::kLaneColumns;
#pragma unroll
    for (int lane_column = 0; lane_column < Columns::kLaneColumns; lane_column += 4) {
      const float4 four = *reinterpret_cast<const float4*>(own + lane_column);
      half_weights_[lane_column] = four.x * half;
      half_weights_[lane_column + 1] = four.y * half;
      half_weights_[lane_column + 2] = four.z * half;
      half_weights_[lane_column + 3] = four.w * half;
    }
  }

  // The part of the epilogue that reads the accumulators, and so delays this warpgroup's next MMA.
  __device__ __forceinline__ void reduce(const float (&acc)[2 * Columns::kLaneColumns]) {
    constexpr int kQuarters = Columns::kLaneQuarters;
#pragma unroll
    for (int token = 0; token < Columns::kLaneTokens; ++token) {
      float quarters[2][kQuarters] = {};
#pragma unroll
      for (int head = 0; head < Columns::kQuarterHeads; ++head) {
#pragma unroll
        for (int quarter = 0; quarter < kQuarters; ++quarter) {
          const int lane_column = (token * kQuarters + quarter) * Columns::kQuarterHeads + head;
#pragma unroll
          for (int key = 0; key < 2; ++key) {
            float& sum = quarters[key][quarter];
            sum = fmaf(half_weights_[lane_column], twice_relu(acc[register_of(lane_column, key)]), sum);
          }
        }
      }
      sums_.of[token][0] = add_in_pairs<kQuarters>(quarters[0]);
      sums_.of[token][1] = add_in_pairs<kQuarters>(quarters[1]);
    }
  }

  // For the tile that was reduced last. Lanes that share a token have a part each.
  __device__ __forceinline__ const LaneValues<Columns>& sums() const { return sums_; }

 private:
  template <int kCount>
  __device__ __forceinline__ static float add_in_pairs(const float* values) {
    if constexpr (kCount == 1) {
      return values[0];
    } else {
      return add_in_pairs<kCount / 2>(values) + add_in_pairs<kCount / 2>(values + kCount / 2);
    }
  }

  float half_weights_[Columns::kLaneColumns];
  LaneValues<Columns> sums_;
};

// In the accumulator a warp has 16 of a tile's keys, which is one score block. A quad has two of those, this far apart.
inline constexpr int kKeyDistance = 8;

__device__ __forceinline__ uint32_t own_block() { return threadIdx.x % kWarpgroupThreads / kWarpSize; }

__device__ __forceinline__ uint32_t first_key_of_quad() {
  return own_block() * kScoreBlock + lane_index() / kQuadLanes;
}

// What a lane keeps of a tile once its stage is released. The default lies past every row's end, so that the first
// iteration of the mainloop stores nothing.
template <int kKeys>
struct LaneKeys {
  uint32_t column = 1U << 31;  // Of the first key.
  uint32_t present = 0;        // A bit for each key of the block.
  float scales[kKeys] = {};

  __device__ __forceinline__ static LaneKeys read(const TileMeta& meta, int32_t tile, uint32_t block, uint32_t first) {
    LaneKeys keys{tile * kScoreTile + first, reinterpret_cast<const uint16_t*>(&meta.present)[block]};
#pragma unroll
    for (int key = 0; key < kKeys; ++key) keys.scales[key] = meta.scales[first + key * kKeyDistance];
    return keys;
  }
};

// nvcc 13.0 would rather recompute such a value for every tile than keep it in a register. It cannot recompute the
// result of a shuffle, so a shuffle from the lane itself pins the value.
__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  return __shfl_sync(kAllLanes, value, static_cast<int>(threadIdx.x));
}

// The same for a value that all lanes share, which stays in a uniform register.
__device__ __forceinline__ uint32_t opaque_uniform(uint32_t value) { return __reduce_max_sync(kAllLanes, value); }

__device__ __forceinline__ float* opaque(float* pointer) {
  ptx::make_opaque(pointer);
  return pointer;
}

// Where an item's results go.
struct ItemTarget {
  const ScoreTarget& target;  // In shared memory.
  bool with_maxima;
  bool holds_in_l2;
};

// Finishes and stores the score of one token against one of the quad's keys: the first in even lanes.
class LaneWriter {
 public:
  using Keys = LaneKeys<1>;

  LaneWriter() = default;

  // `rows` begin with the MMA's tokens, whose `candidates` are in shared memory.
  __device__ __forceinline__ LaneWriter(const ItemTarget& item, Range rows, const Range* candidates, int token,
                                        bool stores)
      : with_maxima_(opaque_uniform(item.with_maxima) != 0), holds_in_l2_(item.holds_in_l2) {
    const ScoreTarget& target = item.target;
    const int32_t row = rows.begin + token - target.rows.begin;
    scores_ = opaque(target.scores.row(row));
    maxima_ = opaque(target.maxima.row(row));
    candidates_ = candidates[token];
    score_columns_ = opaque(stores && token < rows.size() ? target.columns : 0);
    maximum_columns_ = opaque(own_key() % kScoreBlock == 0 ? score_columns_ : 0);
  }

  __device__ __forceinline__ static uint32_t own_key() { return first_key_of_quad() + lane_index() % 2 * kKeyDistance; }

  __device__ __forceinline__ void write(float sum, const Keys& keys, uint32_t key_bit) const {
    const bool wanted = (keys.present & key_bit) != 0 && candidates_.contains(static_cast<int32_t>(keys.column));
    const float score = wanted ? sum * keys.scales[0] : -kInfinity;
    const bool stores = keys.column < score_columns_;
    if (!with_maxima_) return ptx::store_if(stores, scores_ + keys.column, score);
    store_by_policy_if(stores, scores_ + keys.column, score);
    const float of_pair = fmaxf(score, __shfl_xor_sync(kAllLanes, score, 1));
    store_by_policy_if(keys.column < maximum_columns_, maxima_ + keys.column / kScoreBlock,
                       max_over_lanes<kQuadLanes, kWarpSize>(of_pair));
  }

 private:
  __device__ __forceinline__ uint64_t policy() const {
    const uint64_t held = ptx::l2_evict_last();
    return holds_in_l2_ ? held : ptx::l2_policy(true);
  }

  __device__ __forceinline__ void store_by_policy_if(bool condition, float* to, float value) const {
    ptx::store_with_policy_if(condition, to, value, [&] { return policy(); });
  }

  bool with_maxima_;
  bool holds_in_l2_;
  float* scores_;  // The output rows of the token.
  float* maxima_;
  Range candidates_;
  uint32_t score_columns_;  // How many columns of each matrix this lane may store: all or none.
  uint32_t maximum_columns_;
};

// For MMAs in which two or four lanes share a token, as in decoding. They exchange partial sums so that each lane
// finishes a single score, or one for every other token.
template <class Columns>
class SplitTokenEpilogue {
  static constexpr int kWriters = ceil_div(Columns::kLaneTokens, 2);

 public:
  using Keys = LaneWriter::Keys;

  __device__ __forceinline__ SplitTokenEpilogue(const ItemTarget& item, Range rows, const Range* candidates) {
    const int quad_lane = lane_index() % kQuadLanes;
#pragma unroll
    for (int i = 0; i < kWriters; ++i) {
      const int token = Columns::kInQuarters ? 2 * i + quad_lane / 2 : Columns::first_token(quad_lane);
      const bool stores = Columns::kInQuarters ? token < Columns::kTokens : quad_lane % Columns::kTokenLanes < 2;
      writers_[i] = {item, rows, candidates, token, stores};
    }
  }

  __device__ __forceinline__ Keys read_keys(const TileMeta& meta, int32_t tile) const {
    return Keys::read(meta, tile, block_, key_);
  }

  __device__ __forceinline__ void write(const LaneValues<Columns>& sums, const Keys& keys) const {
    float of_key[2 * kWriters] = {};
#pragma unroll
    for (int token = 0; token < Columns::kLaneTokens; ++token)
      of_key[token] = reduce_scatter(sums.of[token][0], sums.of[token][1], takes_second_, 1);
    if constexpr (Columns::kInQuarters) {
#pragma unroll
      for (int i = 0; i < kWriters; ++i)
        writers_[i].write(reduce_scatter(of_key[2 * i], of_key[2 * i + 1], takes_odd_tokens_, 2), keys, key_bit_);
    } else {
      if constexpr (Columns::kTokenLanes == 4) of_key[0] += __shfl_xor_sync(kAllLanes, of_key[0], 2);
      writers_[0].write(of_key[0], keys, key_bit_);
    }
  }

 private:
  LaneWriter writers_[kWriters];
  bool takes_second_ = opaque(lane_index() % 2) != 0;  // Of its quad's keys.
  bool takes_odd_tokens_ = Columns::kInQuarters && opaque(lane_index() & 2) != 0;
  uint32_t block_ = opaque_uniform(own_block());
  uint32_t key_ = opaque(LaneWriter::own_key());
  uint32_t key_bit_ = opaque(1U << key_ % kScoreBlock);
};

// For MMAs in which each lane has all heads of its tokens. It finishes their scores for both its keys.
template <class Columns>
class WholeTokenEpilogue {
 public:
  using Keys = LaneKeys<2>;

  // `rows` begin with the MMA's tokens, whose `candidates` are in shared memory.
  __device__ __forceinline__ WholeTokenEpilogue(const ItemTarget& item, Range rows, const Range* candidates)
      : target_(item.target), with_maxima_(opaque_uniform(item.with_maxima) != 0) {
    const int first_token = Columns::first_token(lane_index() % kQuadLanes);
    live_tokens_ = rows.size() - first_token;
    candidates_ = candidates + first_token;
    const int32_t row = rows.begin + first_token - item.target.rows.begin;
    scores_ = opaque(item.target.scores.row(row));
    maxima_ = opaque(item.with_maxima ? item.target.maxima.row(row + maximum_token()) : nullptr);
    const Range own =
        lane_index() < min(rows.size(), Columns::kTokens) ? candidates[lane_index()] : Range{0, INT32_MAX};
    common_.begin = __reduce_max_sync(kAllLanes, own.begin);
    common_.end = __reduce_min_sync(kAllLanes, own.end) - kKeyDistance;
  }

  __device__ __forceinline__ Keys read_keys(const TileMeta& meta, int32_t tile) const {
    return Keys::read(meta, tile, own_block(), first_key_of_quad());
  }

  __device__ __forceinline__ void write(LaneValues<Columns> values, const Keys& keys) const {
#pragma unroll
    for (auto& pair : values.of) {
      pair[0] *= keys.scales[0];
      pair[1] *= keys.scales[1];
    }
    const bool all_wanted = keys.present == 0xFFFF && common_.contains(static_cast<int32_t>(keys.column));
    bool has_room[2] = {true, true};
    if (!__all_sync(kAllLanes, all_wanted)) {
      pad_unwanted(values, keys);
      for (const int key : {0, 1}) has_room[key] = keys.column + key * kKeyDistance < target_.columns;
    }
    float* out = scores_ + keys.column;
#pragma unroll
    for (int token = 0; token < kTokens; ++token, out += target_.scores.stride) {
      ptx::store_if(token < live_tokens_ && has_room[0], out, values.of[token][0]);
      ptx::store_if(token < live_tokens_ && has_room[1], out + kKeyDistance, values.of[token][1]);
    }
    // With four tokens no register is left for the flag.
    if (kTokens < 4 ? with_maxima_ : __any_sync(kAllLanes, maxima_ != nullptr) != 0)
      write_maxima(values, keys.column, has_room[0]);
  }

 private:
  static constexpr int kTokens = Columns::kLaneTokens;

  // The token whose block maximum ends up in this lane.
  __device__ __forceinline__ static int maximum_token() { return lane_index() / kQuadLanes % kTokens; }

  __device__ __forceinline__ void pad_unwanted(LaneValues<Columns>& values, const Keys& keys) const {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      const Range candidates = candidates_[token];
#pragma unroll
      for (int key = 0; key < 2; ++key) {
        const uint32_t column = keys.column + key * kKeyDistance;
        const bool present = (keys.present >> (column % kScoreBlock) & 1) != 0;
        const bool inside = column - candidates.begin < static_cast<uint32_t>(candidates.end - candidates.begin);
        values.of[token][key] = present && inside ? values.of[token][key] : -kInfinity;
      }
    }
  }

  // A transposing reduction: at each step a lane gives away half of its tokens and reduces the other half. That takes
  // fewer shuffles than a reduction for each token.
  __device__ __forceinline__ void write_maxima(const LaneValues<Columns>& values, uint32_t column,
                                               bool has_room) const {
    float largest[kTokens];
#pragma unroll
    for (int token = 0; token < kTokens; ++token) largest[token] = fmaxf(values.of[token][0], values.of[token][1]);
#pragma unroll
    for (int step = 1; step < kTokens; step *= 2) {
      const bool upper = (maximum_token() & step) != 0;
#pragma unroll
      for (int token = 0; token < kTokens; token += 2 * step) {
        const float kept = upper ? largest[token + step] : largest[token];
        const float given = upper ? largest[token] : largest[token + step];
        largest[token] = fmaxf(kept, __shfl_xor_sync(kAllLanes, given, step * kQuadLanes));
      }
    }
    const float maximum = max_over_lanes<kTokens * kQuadLanes, kWarpSize>(largest[0]);
    const bool stores = lane_index() / kQuadLanes < min(live_tokens_, kTokens);
    ptx::store_if(stores && has_room, maxima_ + column / kScoreBlock, maximum);
  }

  const ScoreTarget& target_;
  bool with_maxima_;
  const Range* candidates_;
  float* scores_;        // The row of the lane's first token.
  float* maxima_;        // The row of its maximum_token.
  int32_t live_tokens_;  // How many of its tokens this lane stores, if positive.
  Range common_;         // If a lane's first key is in here, both its keys are candidates of all the MMA's tokens.
};

}  // namespace sparsemla::gpu::index_scores::sm90
