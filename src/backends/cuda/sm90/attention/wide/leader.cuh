// The leaders score each tile, add the first half of its values, and hand its weights to the followers.
#pragma once

#include <cstdint>

#include "backends/cuda/common/async_copy.cuh"
#include "backends/cuda/common/attention/masking.cuh"
#include "backends/cuda/sm90/attention/wide/line_softmax.cuh"
#include "backends/cuda/sm90/attention/wide/output_half.cuh"

namespace sparsemla::sm90::wide {

template <class Config>
class Leader {
  using Header = TileHeader<Config::kTileKeys>;
  using Barrier = NamedBarrier<1, kWarpgroupThreads>;
  using Logits = float[Config::kTileKeys / 2];
  static constexpr DType kType = Config::Row::kPlainType;
  static constexpr int kSteps = Config::kTileKeys / 16;

 public:
  __device__ __forceinline__ Leader(const Params& params, WideStorage<Config>& shared, const Seat& seat)
      : params_(params), shared_(shared), seat_(seat) {}

  __device__ __forceinline__ void run() {
    WorkItem item = params_.partition.first_item(seat_.team);
    if (item) load_queries(item);
    while (item) {
      OutputHalf<Config> output(0);
      LineSoftmax softmax[2];
      wait_for_copies<0>();
      fence_async_proxy();
      Barrier::sync();
      attend(item, output, softmax);

      const WorkItem next = params_.partition.next_item(seat_.team, item);
      Barrier::sync();
      if (next) load_queries(next);
      const float2 factors = {finish_line(item, 0, softmax[0]), finish_line(item, 1, softmax[1])};
      await_follower();
      hand_over(kStoreResult, factors);
      output.store(params_, item, seat_, factors);
      item = next;
    }
  }

 private:
  __device__ __forceinline__ int line(int side) const {
    return seat_.first_line + 16 * seat_.warp + 8 * side + seat_.row();
  }

  // Returns what the line's sums must be multiplied by. A quad's four lanes store the same totals.
  __device__ __forceinline__ float finish_line(const WorkItem& item, int side, LineSoftmax& softmax) const {
    const SoftmaxTotals totals = softmax.finish();
    store_line_totals(params_, item, line(side), totals);
    return output_factor(line_sink(params_, item, line(side)), totals);
  }

  // Lines past the group's last head are zeros.
  __device__ __forceinline__ void load_queries(const WorkItem& item) const {
    const AttentionProblem& problem = params_.problem;
    const int channel = seat_.lane % 8 * 8;
#pragma unroll 1
    for (int own = 16 * seat_.warp + seat_.lane / 8; own < 16 * (seat_.warp + 1); own += 4) {
      const int32_t member = params_.heads.quotient(seat_.first_line + own);
      const int32_t head = params_.heads.remainder(seat_.first_line + own);
      const bool live = member < item.tokens;
      const int32_t row = item.first_row + (live ? member : 0);
      const SharedAddress to = shared_address(shared_.queries) + Config::tile_offset(own, 2 * channel);
#pragma unroll
      for (int chunk = 0; chunk < Config::Row::kChunks; ++chunk) {
        const int first = chunk * kChunkChannels;
        const uint16_t* from =
            first < kValueChannels ? problem.q_latent.row(row, head) + first : problem.q_rope.row(row, head);
        copy_async<16>(to + chunk * Config::kChunkBytes, from + channel, live);
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ void attend(const WorkItem& item, OutputHalf<Config>& output, LineSoftmax (&softmax)[2]) {
    while (const uint32_t flags = await_seen_tile()) {
      const SharedAddress tile = shared_address(shared_.key_stage(params_, key_position_.stage));
      Logits logits;
      score(logits, tile);
      apply_mask(logits, params_, item, shared_.headers[key_position_.stage], flags, [&](int i) {
        return LogitPlace{i / 4 * 8 + seat_.column() + i % 2, line(i / 2 % 2)};
      });
      const float2 factors = {softmax[0].make_room(largest(logits, 0)), softmax[1].make_room(largest(logits, 1))};
      output.rescale(factors);

      // Each step's product runs behind the next step's exponentials.
      uint32_t weights[kSteps][4];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int block = 0; block < 4; ++block) {
          const float first = softmax[block % 2].weigh(logits[8 * step + 2 * block]);
          weights[step][block] = pack_pair<kType>(first, softmax[block % 2].weigh(logits[8 * step + 2 * block + 1]));
        }
        output.add(weights[step], tile, step);
        shared_.weights[seat_.warp][step][seat_.lane] = {weights[step][0], weights[step][1], weights[step][2],
                                                         weights[step][3]};
      }
      hand_over(kAddTile, factors);
      output.finish_adding();
      free_keys();
      if ((flags & Header::kLastOfItem) != 0) return;
    }
  }

  // Passes over tiles in which no key is seen. Returns the flags of the next other one, or 0 if the item ended first.
  __device__ __forceinline__ uint32_t await_seen_tile() {
    while (true) {
      shared_.key_ring.await_filled(key_position_);
      const uint32_t flags = __shfl_sync(kAllLanes, shared_.headers[key_position_.stage].flags(), 0);
      if ((flags & Header::kSomeKeySeen) != 0) return flags;
      await_follower();
      hand_over(kSkipTile, {});
      free_keys();
      if ((flags & Header::kLastOfItem) != 0) return 0;
    }
  }

  // Also waits until the follower has taken the last handover.
  __device__ __forceinline__ void score(Logits& logits, SharedAddress tile) const {
    const uint64_t queries = swizzled_descriptor(shared_address(shared_.queries));
    const uint64_t keys = swizzled_descriptor(tile);
    fence_async_proxy();
    fence_products();
#pragma unroll
    for (int step = 0; step < 4 * Config::Row::kChunks; ++step) {
      const int offset = Config::tile_offset(0, 32 * step);
      wgmma_64_columns<kType>(logits, advance_descriptor(queries, offset), advance_descriptor(keys, offset), step == 0);
    }
    commit_products();
    await_follower();
    AttentionArch::finish_products(logits);
#pragma unroll
    for (float& logit : logits) logit *= params_.problem.scale * kLog2E;
  }

  __device__ __forceinline__ static float largest(const Logits& logits, int side) {
    float value = -kInfinity;
#pragma unroll
    for (int i = 2 * side; i < Config::kTileKeys / 2; i += 4) value = fmaxf(value, fmaxf(logits[i], logits[i + 1]));
    return value;
  }

  __device__ __forceinline__ void await_follower() const { shared_.handovers[seat_.warp].await_free(handover_); }

  __device__ __forceinline__ void hand_over(uint32_t step, float2 factors) {
    if (seat_.column() == 0) shared_.factors[seat_.warp][seat_.row()] = factors;
    if (seat_.lane == 0) shared_.steps[seat_.warp] = step;
    shared_.handovers[seat_.warp].filled[0].arrive();
    handover_.advance(1);
  }

  __device__ __forceinline__ void free_keys() {
    shared_.key_ring.freed[key_position_.stage].arrive();
    key_position_.advance(params_.key_stages);
  }

  const Params& params_;
  WideStorage<Config>& shared_;
  const Seat seat_;
  RingPosition key_position_;
  RingPosition handover_;
};

}  // namespace sparsemla::sm90::wide
