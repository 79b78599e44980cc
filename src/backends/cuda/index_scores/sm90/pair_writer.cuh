// Writes scores and block maxima where each lane has whole tokens, and finishes the scores of a pair of keys.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/output.cuh"
#include "backends/cuda/index_scores/sm90/head_sums.cuh"
#include "backends/cuda/index_scores/sm90/lane_keys.cuh"
#include "backends/cuda/ptx/memory.cuh"

namespace sparsemla::gpu::sm90::scores {

template <class Columns>
class PairWriter {
 public:
  using Keys = LaneKeys<2>;

  // `rows` begin with the product's tokens, whose `candidates` are in shared memory.
  __device__ __forceinline__ PairWriter(const gpu::ScoreJob& job, Range rows, const Range* candidates) : job_(job) {
    const int first_token = Columns::first_token(gpu::lane_index() % kQuadLanes);
    live_tokens_ = rows.size() - first_token;
    candidates_ = candidates + first_token;
    const int32_t row = rows.begin + first_token - job.target.rows.begin;
    scores_ = opaque(job.target.scores.row(row));
    maxima_ = opaque(job.target.maxima.row(row + maximum_token()));
    const Range own =
        gpu::lane_index() < min(rows.size(), Columns::kTokens) ? candidates[gpu::lane_index()] : Range{0, INT32_MAX};
    common_.begin = __reduce_max_sync(gpu::kAllLanes, own.begin);
    common_.end = __reduce_min_sync(gpu::kAllLanes, own.end) - kKeyDistance;
  }

  __device__ __forceinline__ Keys read_keys(const TileNote& note, int32_t tile) const {
    return Keys::read(note, tile, own_block(), first_key_of_quad());
  }

  __device__ __forceinline__ void write(LaneValues<Columns> values, const Keys& keys) const {
#pragma unroll
    for (auto& pair : values.of) {
      pair[0] *= keys.scales[0];
      pair[1] *= keys.scales[1];
    }
    const bool all_wanted = keys.present == 0xFFFF && common_.contains(static_cast<int32_t>(keys.column));
    if (!__all_sync(gpu::kAllLanes, all_wanted)) pad_unwanted(values, keys);
    float* out = scores_ + keys.column;
#pragma unroll
    for (int token = 0; token < kTokens; ++token, out += job_.target.scores.stride) {
      ptx::store_if(token < live_tokens_ && keys.column < job_.columns, out, values.of[token][0]);
      ptx::store_if(token < live_tokens_ && keys.column + kKeyDistance < job_.columns, out + kKeyDistance,
                    values.of[token][1]);
    }
    if (job_.target.maxima.data != nullptr) write_maxima(values, keys.column);
  }

 private:
  static constexpr int kTokens = Columns::kLaneTokens;

  // The token whose block maximum ends up in this lane.
  __device__ __forceinline__ static int maximum_token() { return gpu::lane_index() / kQuadLanes % kTokens; }

  __device__ __forceinline__ void pad_unwanted(LaneValues<Columns>& values, const Keys& keys) const {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      const Range candidates = candidates_[token];
#pragma unroll
      for (int key = 0; key < 2; ++key) {
        const uint32_t column = keys.column + key * kKeyDistance;
        const bool present = (keys.present >> (column % gpu::kScoreBlock) & 1) != 0;
        const bool inside = column - candidates.begin < static_cast<uint32_t>(candidates.end - candidates.begin);
        values.of[token][key] = present && inside ? values.of[token][key] : -kInfinity;
      }
    }
  }

  // While a lane has several tokens, each shuffle trades half of them, so that all share one ladder of shuffles.
  __device__ __forceinline__ void write_maxima(const LaneValues<Columns>& values, uint32_t column) const {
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
        largest[token] = fmaxf(kept, __shfl_xor_sync(gpu::kAllLanes, given, step * kQuadLanes));
      }
    }
    const float maximum = gpu::largest_of_lanes<kTokens * kQuadLanes, gpu::kWarpSize>(largest[0]);
    const bool stores = gpu::lane_index() / kQuadLanes < min(live_tokens_, kTokens);
    ptx::store_if(stores && column < job_.columns, maxima_ + column / gpu::kScoreBlock, maximum);
  }

  const gpu::ScoreJob& job_;
  const Range* candidates_;
  float* scores_;        // The row of the lane's first token.
  float* maxima_;        // The row of its maximum_token.
  int32_t live_tokens_;  // How many of its tokens this lane stores, if positive.
  Range common_;         // Where a lane's first key may be if both are candidates of all the product's tokens.
};

}  // namespace sparsemla::gpu::sm90::scores
