// The scorers turn each tile of keys into softmax weights, and direct the summers.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/key_products.cuh"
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
    for (WorkItem item = partition.first_item(seat_.team); item; item = partition.next_item(seat_.team, item)) {
      Softmax<Config> softmax(shared_, seat_);
      QueryStager<Config>(params_, shared_, seat_).stage(item);
      uint32_t flags = 0;
      do {
        shared_.key_ring.await_filled(key_position_);
        flags = shared_.headers[key_position_.stage].flags();
        Message<Config>& message = await_message();
        const bool seen = (flags & Header::kSomeKeySeen) != 0;
        send(seen ? weigh_tile(item, flags, softmax, message) : kSkipTile);
        key_position_.advance(params_.key_stages);
      } while ((flags & Header::kLastOfItem) == 0);
      finish_item(item, softmax);
    }
    await_message();
    send(kStop);
  }

 private:
  __device__ __forceinline__ Message<Config>& await_message() {
    shared_.weight_ring.await_free(weight_position_);
    return shared_.messages[weight_position_.stage];
  }

  __device__ __forceinline__ void send(uint32_t steps) {
    if (seat_.warp == 0 && seat_.lane == 0) shared_.messages[weight_position_.stage].steps = steps;
    shared_.weight_ring.filled[weight_position_.stage].arrive_for_warp();
    weight_position_.advance(kWeightStages);
  }

  // Returns the summers' steps.
  __device__ __forceinline__ uint32_t weigh_tile(const WorkItem& item, uint32_t flags, Softmax<Config>& softmax,
                                                 Message<Config>& message) {
    const KeyProducts<Config> products(shared_.key_stage(params_, key_position_.stage), seat_);
    Logits logits;
    products.multiply(logits, shared_, message, params_.split_queries);
    const int exponents[2] = {products.exponent(0), products.exponent(1)};
    to_logits(logits, exponents);
    if ((flags & Header::kBiased) != 0) add_bias(logits, item);
    if ((flags & Header::kSomeKeyHidden) != 0) hide_keys(logits);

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

  __device__ __forceinline__ int key_of(int entry) const {
    return seat_.warp * kWarpKeys + seat_.row() + entry / 2 % 2 * 8;
  }
  __device__ __forceinline__ int line_of(int entry) const {
    return seat_.first_line + entry / 4 * 8 + seat_.column() + entry % 2;
  }

  __device__ __forceinline__ void hide_keys(Logits& logits) const {
    const Header& header = shared_.headers[key_position_.stage];
#pragma unroll
    for (int i = 0; i < Config::kSums; ++i) {
      const int member = min(params_.heads.quotient(line_of(i)), kMaxGroupTokens);
      if (((header.seen_by[key_of(i)] >> member) & 1) == 0) logits[i] = -kInfinity;
    }
  }

  // Registers cannot be indexed at run time, so they rotate past one copy of the look-up.
  __device__ __forceinline__ void add_bias(Logits& logits, const WorkItem& item) const {
    const Header& header = shared_.headers[key_position_.stage];
#pragma unroll 1
    for (int i = 0; i < Config::kSums; ++i) {
      const int member = params_.heads.quotient(line_of(i));
      float logit = logits[0];
      if (member < item.tokens && ((header.seen_by[key_of(i)] >> member) & 1) != 0) {
        const float bias = problem_.mask.bias(item.first_row + member, header.first_position + member,
                                              params_.heads.remainder(line_of(i)), header.indices[key_of(i)]);
        logit = bias == -kInfinity ? bias : fmaf(bias, kLog2E, logit);
      }
#pragma unroll
      for (int j = 1; j < Config::kSums; ++j) logits[j - 1] = logits[j];
      logits[Config::kSums - 1] = logit;
    }
  }

  __device__ __forceinline__ void finish_item(const WorkItem& item, const Softmax<Config>& softmax) {
    const SoftmaxTotals totals = softmax.finish();
    const int32_t lines = item.tokens * problem_.heads;
    const int32_t line = seat_.first_line + softmax.own_line();
    float factor = 0.0F;
    if (softmax.own_line() < Config::kLines && line < lines) {
      if (item.slot == kNoSlot) {
        const int32_t head = params_.heads.remainder(line);
        store_totals(problem_, item.first_row + params_.heads.quotient(line), head, totals);
        factor = output_factor(problem_, head, totals);
      } else {
        params_.partials.totals[params_.partials.line(item.slot, line)] = totals;
        factor = reciprocal_or_zero(totals.mass);
      }
    }
    Message<Config>& message = await_message();
    if (softmax.own_line() < Config::kLines)
      message.factors[softmax.own_line()] = factor * shared_key_factor<Config>(problem_.keys.cache);
    if (softmax.own_line() == 0) {
      message.first_row = item.first_row;
      message.lines[0] = seat_.first_line;
      message.lines[1] = lines;
      message.slot = item.slot;
    }
    send(kStoreResult);
  }

  const Params& params_;
  const AttentionProblem& problem_;
  Storage<Config>& shared_;
  const Seat seat_;
  RingPosition key_position_;
  RingPosition weight_position_;
};

}  // namespace sparsemla::gpu::attention
