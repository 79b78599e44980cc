// The role that multiplies each tile's keys by the queries, masks the logits, and hands them to the PV consumers.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/key_products.cuh"
#include "backends/cuda/attention/general/stage_sender.cuh"
#include "backends/cuda/attention/masking.cuh"

namespace sparsemla::gpu::attention {

template <class Config>
class QkConsumer {
  using Header = TileHeader<Config::kTileKeys>;
  using Mma = QkMma<Config>;

  // For Q row CTA b, values 4b and 4b + 1 are a thread's two Q rows for its first key; the next two, for its second.
  using Logits = float[Config::kAccs];

 public:
  __device__ __forceinline__ QkConsumer(const Params& params, Storage<Config>& shared)
      : params_(params), shared_(shared), coord_(with_pinned_lane(thread_coord<Config>(params))) {}

  __device__ __forceinline__ void run() {
    const WorkPartition& partition = params_.partition;
    pdl_wait_unless_warming_up(coord_);
    uint32_t item_parity = 0;
    WorkItem item = partition.first_item(coord_.cta_group);
    if (item) StageLoader<Config>(params_, shared_).load_queries(coord_, item);
    for (; item; item = partition.next_item(coord_.cta_group, item)) {
      for (int q_row = 0; q_row < Config::kQRows; q_row += Config::kStageQRows) {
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
    const Mma mma(shared_.warp_rows(params_, position_, coord_.warp), coord_);
    Logits logits;
    mma.multiply(logits, shared_, shared_.group_scales[position_.stage], params_.two_term_queries);
    scale_logits(logits, mma);
    if (__builtin_expect((flags & (Header::kBiased | Header::kSomeKeyHidden)) != 0, 0)) {
      const ThreadCoord coord = thread_coord<Config>(params_);
      apply_mask(logits, params_, item, shared_.headers[position_.stage], flags, [&](int i) {
        return LogitCoord{coord.warp * kWarpKeys + coord.row() + i / 2 % 2 * 8,
                          coord.first_q_row + i / 4 * 8 + coord.column() + i % 2};
      });
    }
    hand_over(logits, mma);
  }

  __device__ __forceinline__ void scale_logits(Logits& logits, const Mma& mma) const {
#pragma unroll
    for (int i = 0; i < Config::kAccs; ++i) {
      const float2 factors = q_row_pair(shared_.logit_factors, coord_, i / 4);
      const float factor = i % 2 == 0 ? factors.x : factors.y;
      if constexpr (Config::Row::kGroupScales) {
        const int key = i / 2 % 2;
        logits[i] = saturating_fma(logits[i] * mma.unit(key), factor, static_cast<float>(mma.exponent(key)));
      } else {
        logits[i] =
            saturating_mul(logits[i], saturating_mul(factor, shared_key_factor<Config>(params_.problem.keys.cache)));
      }
    }
  }

  __device__ __forceinline__ void hand_over(const Logits& logits, const Mma& mma) {
    Handover<Config>& handover = shared_.handover;
    handover.taken.wait(handover_parity_ ^= 1);
#pragma unroll
    for (int set = 0; set < Config::kQRowSets; ++set) {
      const float* first = logits + set / 2 * 4 + set % 2;
      handover.logits[set][coord_.warp][coord_.lane] = {first[0], first[2]};
    }
    if (Config::Row::kGroupScales && coord_.column() == 0)
      handover.inverse_scales[coord_.row()][coord_.warp] = mma.inverse_scales();
  }

  const Params& params_;
  Storage<Config>& shared_;
  ThreadCoord coord_;
  TilePosition position_;
  uint32_t handover_parity_ = 0;
};

}  // namespace sparsemla::gpu::attention
