// Writes scores and block maxima where two or four lanes share a token, as in decoding. They trade their sums so that
// each finishes a single score.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/output.cuh"
#include "backends/cuda/index_scores/sm90/head_sums.cuh"
#include "backends/cuda/index_scores/sm90/lane_keys.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/tma.cuh"

namespace sparsemla::gpu::sm90::scores {

template <class Columns>
class SingleWriter {
 public:
  using Keys = LaneKeys<1>;

  // `rows` begin with the product's tokens, whose `candidates` are in shared memory.
  __device__ __forceinline__ SingleWriter(const gpu::ScoreJob& job, Range rows, const Range* candidates) : job_(job) {
    const int token = Columns::first_token(gpu::lane_index() % kQuadLanes);
    const int token_lane = gpu::lane_index() % Columns::kTokenLanes;
    const int32_t row = rows.begin + token - job.target.rows.begin;
    scores_ = opaque(job.target.scores.row(row));
    maxima_ = opaque(job.target.maxima.row(row));
    candidates_ = candidates[token];
    takes_second_ = opaque(token_lane % 2) != 0;
    key_ = opaque(first_key_of_quad() + token_lane % 2 * kKeyDistance);
    key_bit_ = opaque(1U << key_ % gpu::kScoreBlock);
    score_columns_ = opaque(token_lane < 2 && token < rows.size() ? job.columns : 0);
    maximum_columns_ = opaque(key_ % gpu::kScoreBlock == 0 ? score_columns_ : 0);
  }

  __device__ __forceinline__ Keys read_keys(const TileNote& note, int32_t tile) const {
    return Keys::read(note, tile, block_, key_);
  }

  __device__ __forceinline__ void write(const LaneValues<Columns>& sums, const Keys& keys) const {
    const auto [first, second] = sums.of[0];
    float total = (takes_second_ ? second : first) + __shfl_xor_sync(gpu::kAllLanes, takes_second_ ? first : second, 1);
    if constexpr (Columns::kTokenLanes == 4) total += __shfl_xor_sync(gpu::kAllLanes, total, 2);
    const bool wanted = (keys.present & key_bit_) != 0 && candidates_.contains(static_cast<int32_t>(keys.column));
    const float score = wanted ? total * keys.scales[0] : -kInfinity;
    const bool stores = keys.column < score_columns_;
    if (job_.target.maxima.data == nullptr) return ptx::store_if(stores, scores_ + keys.column, score);
    store_by_policy_if(stores, scores_ + keys.column, score);
    const float of_pair = fmaxf(score, __shfl_xor_sync(gpu::kAllLanes, score, 1));
    store_by_policy_if(keys.column < maximum_columns_, maxima_ + keys.column / gpu::kScoreBlock,
                       gpu::largest_of_lanes<kQuadLanes, gpu::kWarpSize>(of_pair));
  }

 private:
  __device__ __forceinline__ static uint64_t policy_for(const gpu::ScoreTarget& target) {
    const uint64_t held = ptx::l2_evict_last();
    return target.holds_in_l2 ? held : ptx::l2_policy(true);
  }

  __device__ __forceinline__ void store_by_policy_if(bool condition, float* to, float value) const {
    ptx::store_if(condition, to, value, policy_for(job_.target));
  }

  const gpu::ScoreJob& job_;
  float* scores_;  // The rows of the lane's token.
  float* maxima_;
  Range candidates_;
  bool takes_second_;  // Of its quad's keys.
  uint32_t block_ = opaque_uniform(own_block());
  uint32_t key_;
  uint32_t key_bit_;
  uint32_t score_columns_;  // How many of each this lane may store: all or none.
  uint32_t maximum_columns_;
};

}  // namespace sparsemla::gpu::sm90::scores
