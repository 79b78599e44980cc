// Two squads take turns to weigh a tile, and both add every tile's values, each to its own half of the channels. While
// one computes weights, the other multiplies the next tile's keys.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/key_products.cuh"
#include "backends/cuda/common/attention/masking.cuh"
#include "backends/cuda/common/attention/queries.cuh"
#include "backends/cuda/common/attention/softmax.cuh"
#include "backends/cuda/common/attention/value_sums.cuh"

namespace sparsemla::gpu::attention {

template <class Config>
class Squad {
  using Header = TileHeader<Config::kTileKeys>;

 public:
  __device__ __forceinline__ Squad(const Params& params, Storage<Config>& shared)
      : params_(params), problem_(params.problem), shared_(shared), seat_(take_seat<Config>(params)) {}

  __device__ __forceinline__ void run() {
    const WorkPartition& partition = params_.partition;
    if (partition.balanced()) wait_for_earlier_kernels();
    WorkItem item = partition.first_item(seat_.team);
    prefetch_queries<Config>(params_, item, seat_);
    wait_unless_rehearsing(seat_);
    auto first_queries = QueryStager<Config>(params_, shared_, seat_).load_first(item);
    while (item) {
      seat_ = take_seat<Config>(params_);
      Softmax<Config> softmax(shared_, seat_);
      QueryStager<Config>(params_, shared_, seat_).stage(item, first_queries);
      BothSquadsBarrier<Config>::sync();
      prefetch_queries<Config>(params_, partition.next_item(seat_.team, item), seat_);
      prepare_destination(item, softmax.own_line());
      ValueSums<Config> sums(seat_);
      attend(item, softmax, sums);

      seat_ = take_seat<Config>(params_);
      const SoftmaxTotals totals = finish_softmax(softmax);
      const WorkItem next = partition.next_item(seat_.team, item);
      first_queries = {};
      if (next) first_queries = QueryStager<Config>(params_, shared_, seat_).load_first(next);
      store(item, sums);
      if (softmax.own_line() < Config::kLines)
        store_line_totals(params_, item, seat_.first_line + softmax.own_line(), totals);
      item = next;
    }
  }

 private:
  __device__ __forceinline__ static bool shows_keys(uint32_t flags) { return (flags & Header::kSomeKeySeen) != 0; }

  __device__ __forceinline__ void attend(const WorkItem& item, Softmax<Config>& softmax, ValueSums<Config>& sums) {
    TileLogits<Config> logits;
    int weigher = 0;  // Each item starts with the same squad, so that its bits do not depend on the items before it.
    uint32_t scored_flags = 0;  // Those of the tile whose logits this squad holds.
    uint32_t flags = 0;
    do {
      // Keeps the compiler from holding all that follows from the lane in registers.
      if constexpr (Config::kCrowded) asm volatile("" : "+r"(seat_.lane));
      const bool scored = shows_keys(scored_flags);
      flags = scored ? scored_flags : await_tile(position_);
      scored_flags = 0;
      if (!shows_keys(flags)) {
        free_keys();
        continue;
      }
      const bool own = weigher == seat_.squad;
      RingPosition own_position = position_;
      if (!own && params_.scores_ahead && (flags & Header::kLastOfItem) == 0) {
        own_position.advance(params_.key_stages);
        scored_flags = await_tile(own_position);
      }
      if (own ? !scored : shows_keys(scored_flags))
        score(logits, item, own_position, own ? flags : scored_flags, softmax);
      if (own) weigh(logits, softmax);
      add_values(weigher, softmax, sums);
      weigher ^= 1;
    } while ((flags & Header::kLastOfItem) == 0);
  }

  // Returns its flags. The shuffle tells the compiler that a warp stays together.
  __device__ __forceinline__ uint32_t await_tile(RingPosition at) const {
    shared_.key_ring.await_filled(at);
    return __shfl_sync(kAllLanes, shared_.headers[at.stage].flags(), 0);
  }

  __device__ __forceinline__ void score(TileLogits<Config>& logits, const WorkItem& item, RingPosition at,
                                        uint32_t flags, const Softmax<Config>& softmax) const {
    const KeyProducts<Config> products(shared_.key_stage(params_, at.stage), seat_);
    products.multiply(logits.values, shared_, shared_.group_scales[at.stage], params_.split_queries);
    logits.exponents[0] = products.exponent(0);
    logits.exponents[1] = products.exponent(1);
    scale_sums(logits);
    const bool wants_peaks = problem_.max_logits.data != nullptr;
    if (__builtin_expect((flags & (Header::kBiased | Header::kSomeKeyHidden)) == 0 && !wants_peaks, 1)) return;
    const Seat seat = take_seat<Config>(params_);
    apply_mask(logits.values, params_, item, shared_.headers[at.stage], flags, [&](int i) {
      return LogitPlace{seat.warp * kWarpKeys + seat.row() + i / 2 % 2 * 8,
                        seat.first_line + i / 4 * 8 + seat.column() + i % 2};
    });
    if (wants_peaks) softmax.track_peaks(logits);
  }

  __device__ __forceinline__ void scale_sums(TileLogits<Config>& logits) const {
#pragma unroll
    for (int i = 0; i < Config::kSums; ++i) {
      const float2 factors = line_pair(shared_.logit_factors, seat_, i / 4);
      const float factor = i % 2 == 0 ? factors.x : factors.y;
      float& value = logits.values[i];
      if constexpr (Config::Row::kGroupScales) {
        const int exponent = logits.exponents[i / 2 % 2];
        value = fmaf(value * power_of_two(exponent), factor, static_cast<float>(exponent));
      } else {
        value *= factor * shared_key_factor<Config>(problem_.keys.cache);
      }
    }
  }

  __device__ __forceinline__ void weigh(const TileLogits<Config>& logits, Softmax<Config>& softmax) const {
    Message<Config>& message = shared_.messages[seat_.squad];
    message.references_moved[seat_.warp] = softmax.weigh(logits, message.factors, shared_.weights[seat_.squad]);
    Config::Arch::publish_operands();
    shared_.posted[seat_.squad].arrive();
  }

  __device__ __forceinline__ void add_values(int weigher, Softmax<Config>& softmax, ValueSums<Config>& sums) {
    shared_.posted[weigher].wait((post_parities_ >> weigher) & 1);
    post_parities_ ^= 1U << weigher;
    Message<Config>& message = shared_.messages[weigher];
    const uint32_t moved = message.references_moved[0];
    sums.add({shared_address(shared_.key_stage(params_, position_.stage)), shared_address(shared_.weights[weigher]),
              shared_.group_scales[position_.stage]},
             [&] {
               if (__builtin_expect(__shfl_sync(kAllLanes, moved, 0) != 0, 0)) {
                 sums.rescale(message.factors);
                 if (weigher != seat_.squad) softmax.rescale(message.factors);
               }
             });
    // The values are in registers by now, so their stage need not wait for the last products.
    free_keys();
    sums.finish_adding();
  }

  __device__ __forceinline__ void free_keys() {
    shared_.key_ring.freed[position_.stage].arrive();
    position_.advance(params_.key_stages);
  }

  // All that can be known before the last tile. Until then a line's factor holds its sink.
  __device__ __forceinline__ void prepare_destination(const WorkItem& item, int own_line) const {
    if (own_line >= Config::kLines) return;
    const int32_t line = seat_.first_line + own_line;
    shared_.destinations[own_line] = {line_channels(params_, item, line), line_sink(params_, item, line)};
  }

  __device__ __forceinline__ SoftmaxTotals finish_softmax(const Softmax<Config>& softmax) const {
    const SoftmaxTotals totals = softmax.finish();
    if (softmax.own_line() < Config::kLines) {
      float& factor = shared_.destinations[softmax.own_line()].factor;
      factor = output_factor(factor, totals) * shared_key_factor<Config>(problem_.keys.cache);
    }
    BothSquadsBarrier<Config>::sync();
    return totals;
  }

  __device__ __forceinline__ void store(const WorkItem& item, const ValueSums<Config>& sums) const {
    if (item.slot != kNoSlot) {
      sums.template store<DType::kFloat32>(shared_.destinations);
    } else if (problem_.dtype == DType::kBFloat16) {
      sums.template store<DType::kBFloat16>(shared_.destinations);
    } else {
      sums.template store<DType::kFloat16>(shared_.destinations);
    }
  }

  const Params& params_;
  const AttentionProblem& problem_;
  Storage<Config>& shared_;
  Seat seat_;
  RingPosition position_;
  uint32_t post_parities_ = 0;  // A bit for each squad.
};

}  // namespace sparsemla::gpu::attention
