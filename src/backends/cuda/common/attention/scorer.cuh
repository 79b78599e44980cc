// The scorers turn each tile of keys into softmax weights, and direct the summers.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/key_products.cuh"
#include "backends/cuda/common/attention/masking.cuh"
#include "backends/cuda/common/attention/queries.cuh"
#include "backends/cuda/common/attention/softmax.cuh"

namespace sparsemla::gpu::attention {

template <class Config>
class Scorer {
  using Header = TileHeader<Config::kTileKeys>;
  using Logits = typename Softmax<Config>::Logits;

 public:
  __device__ __forceinline__ Scorer(const Params& params, Storage<Config>& shared, const Seat& seat)
      : params_(params), problem_(params.problem), shared_(shared), seat_(seat) {}

  __device__ __forceinline__ void run() {
    const WorkPartition& partition = params_.partition;
    if constexpr (Config::kLines > 16) prefetch_queries<Config>(params_, partition.first_item(seat_.team), seat_);
    for (WorkItem item = partition.first_item(seat_.team); item; item = partition.next_item(seat_.team, item)) {
      Softmax<Config> softmax(shared_, seat_);
      QueryStager<Config>(params_, shared_, seat_).stage(item);
      prefetch_queries<Config>(params_, partition.next_item(seat_.team, item), seat_);
      uint32_t flags = 0;
      do {
        shared_.key_ring.await_filled(key_position_);
        flags = shared_.headers[key_position_.stage].flags();
        Message<Config>& message = await_message();
        if ((flags & Header::kSomeKeySeen) != 0) {
          post(weigh_tile(item, flags, softmax, message));
        } else {
          send();
          post(kSkipTile);
        }
        key_position_.advance(params_.key_stages);
        if (!can_hold_message(flags)) send();
      } while ((flags & Header::kLastOfItem) == 0);
      finish_item(item, softmax);
    }
    await_message();
    post(kStop);
    send();
  }

 private:
  __device__ __forceinline__ Message<Config>& await_message() {
    shared_.weight_ring.await_free(weight_position_);
    return shared_.messages[weight_position_.stage];
  }

  // Completes the message. It is held until `send`, which must come before the next is completed.
  __device__ __forceinline__ void post(uint32_t steps) {
    if (seat_.warp == 0 && seat_.lane == 0) shared_.messages[weight_position_.stage].steps = steps;
    held_stage_ = static_cast<int>(weight_position_.stage);
    weight_position_.advance(Config::kWeightStages);
  }

  __device__ __forceinline__ void send() {
    if (held_stage_ >= 0) shared_.weight_ring.filled[held_stage_].arrive_for_warp();
    held_stage_ = -1;
  }

  // The scorers set the pace. If they can start the next tile at once, the summers wait until its products are done,
  // and so use the tensor cores during its softmax.
  __device__ __forceinline__ bool can_hold_message(uint32_t flags) const {
    if (!Config::kSummersLag || (flags & Header::kLastOfItem) != 0 || params_.key_stages < 3) return false;
    return __all_sync(kAllLanes, shared_.key_ring.filled[key_position_.stage].is_over(key_position_.lap_parity));
  }

  // Returns the summers' steps.
  __device__ __forceinline__ uint32_t weigh_tile(const WorkItem& item, uint32_t flags, Softmax<Config>& softmax,
                                                 Message<Config>& message) {
    const KeyProducts<Config> products(shared_.key_stage(params_, key_position_.stage), seat_);
    Logits logits;
    products.multiply(logits, shared_, message, params_.split_queries);
    send();
    const int exponents[2] = {products.exponent(0), products.exponent(1)};
    to_logits(logits, exponents);
    apply_mask(logits, params_, item, shared_.headers[key_position_.stage], flags, [&](int i) {
      return LogitPlace{seat_.warp * kWarpKeys + seat_.row() + i / 2 % 2 * 8,
                        seat_.first_line + i / 4 * 8 + seat_.column() + i % 2};
    });

    if (problem_.max_logits.data != nullptr) softmax.track_peaks(logits, exponents);
    const bool moved = softmax.make_room(logits, message.factors);
    softmax.store_weights(logits, exponents, shared_.weights[weight_position_.stage]);
    Config::Arch::publish_operands();
    return kAddTile | (moved ? kRescale : 0);
  }

  // From sums to base-2 logits, each plus its key's exponent.
  __device__ __forceinline__ void to_logits(Logits& sums, const int (&exponents)[2]) const {
#pragma unroll
    for (int i = 0; i < Config::kSums; ++i) {
      const float2 factors = line_pair(shared_.logit_factors, seat_, i / 4);
      const float factor = i % 2 == 0 ? factors.x : factors.y;
      if constexpr (Config::Row::kGroupScales) {
        const int exponent = exponents[i / 2 % 2];
        sums[i] = fmaf(sums[i] * power_of_two(exponent), factor, static_cast<float>(exponent));
      } else {
        sums[i] *= factor * shared_key_factor<Config>(problem_.keys.cache);
      }
    }
  }

  __device__ __forceinline__ void finish_item(const WorkItem& item, const Softmax<Config>& softmax) {
    const SoftmaxTotals totals = softmax.finish();
    const int32_t line = seat_.first_line + softmax.own_line();
    const bool has_line = softmax.own_line() < Config::kLines;
    const float factor = has_line ? finish_line(params_, item, line, totals) : 0.0F;
    Message<Config>& message = await_message();
    if (has_line) message.factors[softmax.own_line()] = factor * shared_key_factor<Config>(problem_.keys.cache);
    if (softmax.own_line() == 0) {
      message.first_row = item.first_row;
      message.lines[0] = seat_.first_line;
      message.lines[1] = item.tokens * problem_.heads;
      message.slot = item.slot;
    }
    post(kStoreResult);
    send();
  }

  const Params& params_;
  const AttentionProblem& problem_;
  Storage<Config>& shared_;
  const Seat seat_;
  RingPosition key_position_;
  RingPosition weight_position_;
  int held_stage_ = -1;
};

}  // namespace sparsemla::gpu::attention
