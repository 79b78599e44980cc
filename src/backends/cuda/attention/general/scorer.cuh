// The squad that multiplies each tile's keys by the queries, masks the logits, and hands them to the adders.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/key_products.cuh"
#include "backends/cuda/attention/general/stage_sender.cuh"
#include "backends/cuda/attention/masking.cuh"

namespace sparsemla::gpu::attention {

template <class Config>
class Scorer {
  using Header = TileHeader<Config::kTileKeys>;
  using Products = KeyProducts<Config>;

  // For line block b, values 4b and 4b + 1 are a thread's two lines for its first key; the next two, for its second.
  using Logits = float[Config::kSums];

 public:
  __device__ __forceinline__ Scorer(const Params& params, Storage<Config>& shared)
      : params_(params), shared_(shared), seat_(with_pinned_lane(take_seat<Config>(params))) {}

  __device__ __forceinline__ void run() {
    const WorkPartition& partition = params_.partition;
    wait_unless_rehearsing(seat_);
    uint32_t item_parity = 0;
    WorkItem item = partition.first_item(seat_.team);
    if (item) StageSender<Config>(params_, shared_).send_queries(seat_, item);
    for (; item; item = partition.next_item(seat_.team, item)) {
      for (int line = 0; line < Config::kLines; line += Config::kStageLines) {
        shared_.key_ring.consumer_wait(position_);
        pass_stage_on();
      }
      shared_.queries_converted.wait(item_parity);
      item_parity ^= 1;
      score_tiles(item);
    }
  }

 private:
  __device__ __forceinline__ void score_tiles(const WorkItem& item) {
    uint32_t flags = 0;
    do {
      shared_.key_ring.consumer_wait(position_);
      flags = shared_.tile_flags(position_.stage);
      if ((flags & Header::kSomeKeySeen) != 0) score(item, flags);
      pass_stage_on();
    } while ((flags & Header::kLastOfItem) == 0);
  }

  __device__ __forceinline__ void pass_stage_on() {
    shared_.scored[position_.stage].arrive();
    position_.advance(params_);
  }

  __device__ __forceinline__ void score(const WorkItem& item, uint32_t flags) {
    const Products products(shared_.warp_rows(params_, position_, seat_.warp), seat_);
    Logits logits;
    products.multiply(logits, shared_, shared_.group_scales[position_.stage], params_.split_queries);
    scale_sums(logits, products);
    if (__builtin_expect((flags & (Header::kBiased | Header::kSomeKeyHidden)) != 0, 0)) {
      const Seat seat = take_seat<Config>(params_);
      apply_mask(logits, params_, item, shared_.headers[position_.stage], flags, [&](int i) {
        return LogitPlace{seat.warp * kWarpKeys + seat.row() + i / 2 % 2 * 8,
                          seat.first_line + i / 4 * 8 + seat.column() + i % 2};
      });
    }
    hand_over(logits, products);
  }

  __device__ __forceinline__ void scale_sums(Logits& sums, const Products& products) const {
#pragma unroll
    for (int i = 0; i < Config::kSums; ++i) {
      const float2 factors = line_pair(shared_.logit_factors, seat_, i / 4);
      const float factor = i % 2 == 0 ? factors.x : factors.y;
      if constexpr (Config::Row::kGroupScales) {
        const int key = i / 2 % 2;
        sums[i] = saturating_fma(sums[i] * products.unit(key), factor, static_cast<float>(products.exponent(key)));
      } else {
        sums[i] =
            saturating_mul(sums[i], saturating_mul(factor, shared_key_factor<Config>(params_.problem.keys.cache)));
      }
    }
  }

  __device__ __forceinline__ void hand_over(const Logits& logits, const Products& products) {
    Handover<Config>& handover = shared_.handover;
    handover.taken.wait(handover_parity_ ^= 1);
#pragma unroll
    for (int set = 0; set < Config::kLineSets; ++set) {
      const float* first = logits + set / 2 * 4 + set % 2;
      handover.logits[set][seat_.warp][seat_.lane] = {first[0], first[2]};
    }
    if (Config::Row::kGroupScales && seat_.column() == 0)
      handover.inverse_scales[seat_.row()][seat_.warp] = products.inverse_scales();
  }

  const Params& params_;
  Storage<Config>& shared_;
  Seat seat_;
  TilePosition position_;
  uint32_t handover_parity_ = 0;
};

}  // namespace sparsemla::gpu::attention
