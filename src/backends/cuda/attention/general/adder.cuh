// The two squads that turn each tile's logits into weights, a few lines a warp, and then add its values, each squad to
// its own half of the channels. They also convert the queries and store the result.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/key_scales.cuh"
#include "backends/cuda/attention/general/partner.cuh"
#include "backends/cuda/attention/general/query_conversion.cuh"
#include "backends/cuda/attention/general/softmax.cuh"
#include "backends/cuda/attention/general/value_sums.cuh"
#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/ptx/registers.cuh"

namespace sparsemla::gpu::attention {

template <class Config>
class Adder {
  using Header = TileHeader<Config::kTileKeys>;
  using Barrier = AddersBarrier<Config>;

 public:
  __device__ __forceinline__ Adder(const Params& params, Storage<Config>& shared)
      : params_(params), shared_(shared), seat_(take_seat<Config>(params)) {}

  // An item's result is stored after the next item's queries are converted, so that the scorers can start meanwhile.
  __device__ __forceinline__ void run() {
    const WorkPartition& partition = params_.partition;
    wait_unless_rehearsing(seat_);
    Softmax<Config> softmax(shared_, seat_);
    ValueSums<Config> sums(seat_);
    for (uint32_t done = 0;; ++done) {
      const WorkItem& finished = shared_.added_items[(done + 1) % 2];
      WorkItem& started = shared_.added_items[done % 2];
      seat_ = take_seat<Config>(params_);
      const WorkItem next = done == 0 ? partition.first_item(seat_.team) : partition.next_item(seat_.team, finished);
      if (threadIdx.x == 0) started = next;
      if (next) take_queries(next);
      if (done > 0) finish(finished, softmax, sums);
      if (!next) return;
      Barrier::sync();
      seat_ = take_seat<Config>(params_);
      // With 64 lines, only the adders of mixed values are given a register to spare.
      if constexpr (Config::kLines < 64 || Config::kPlainValues) seat_ = with_pinned_lane(seat_);
      softmax.start();
      carry_ = {};
      sums.clear();
      if (softmax.owns_line()) prepare_destination(started, softmax.own_line());
      add_tiles(softmax, sums);
    }
  }

 private:
  // The scorers have passed these stages on, so they are done with the last item's queries.
  __device__ __forceinline__ void take_queries(const WorkItem& item) {
    constexpr int kWarpLines = Config::kStageLines / Config::kAdderWarps;
    const int warp = seat_.squad * Config::kSquadWarps + seat_.warp;
    const int lines = item.tokens * params_.problem.heads - seat_.first_line;
#pragma unroll 1
    for (int first = warp * kWarpLines; first < Config::kLines; first += Config::kStageLines) {
      const std::byte* own = shared_.warp_rows(params_, position_, warp / kAdderSquads) +
                             warp % kAdderSquads * kWarpLines * Config::kLineBytes;
      shared_.scored[position_.stage].wait(position_.phase);
      convert_queries<Config, kWarpLines>(params_, shared_, first, seat_.lane, [&](int line) {
        const std::byte* latent = own + (line - first) * Config::kLineBytes;
        return line < lines ? QueryShare<Config>::read(latent, latent + 2 * kMlaHead.value_width, seat_.lane)
                            : QueryShare<Config>();
      });
      free_keys();
    }
    Config::Arch::publish_operands();
    shared_.queries_converted.arrive();
  }

  __device__ __forceinline__ void add_tiles(Softmax<Config>& softmax, ValueSums<Config>& sums) {
    uint32_t flags = 0;
    do {
      // Keeps the compiler from holding all that follows from the lane in registers.
      if constexpr (Config::kCrowded) ptx::make_opaque(seat_.lane);
      shared_.scored[position_.stage].wait(position_.phase);
      flags = shared_.tile_flags(position_.stage);
      if ((flags & Header::kSomeKeySeen) != 0) {
        add_tile(softmax, sums);
      } else {
        free_keys();
      }
    } while ((flags & Header::kLastOfItem) == 0);
  }

  __device__ __forceinline__ void add_tile(Softmax<Config>& softmax, ValueSums<Config>& sums) {
    const bool moved = softmax.weigh(params_, handover_parity_, carry_);
    handover_parity_ ^= 1;
    const auto rows = [&](int warp) { return shared_address(shared_.warp_rows(params_, position_, warp)); };
    sums.add({{rows(0), rows(2)}, shared_address(shared_.weights), shared_.group_scales[position_.stage]}, [&] {
      if (__builtin_expect(Barrier::sync_any(moved), 0)) sums.rescale(params_, carry_, shared_.rescalings);
    });
    carry_.count_tile();
    // The values are in registers by now, so their stage need not wait for the last products.
    free_keys();
    sums.finish_adding();
  }

  __device__ __forceinline__ void finish(const WorkItem& item, Softmax<Config>& softmax,
                                         ValueSums<Config>& sums) const {
    if (carry_.was_used()) {
      sums.add_carry(params_);
      softmax.add_carry(params_);
    }
    const bool paired = Config::Arch::kClusters && params_.paired;
    const Partner<Config> partner(params_, shared_, seat_);
    const SoftmaxTotals own = softmax.finish();
    const SoftmaxTotals totals = paired ? partner.merge_totals(own, softmax.owns_line(), softmax.own_line()) : own;
    if (softmax.owns_line()) {
      float& factor = shared_.destinations[softmax.own_line()].factor;
      factor = output_factor(factor, totals) * Softmax<Config>::sum_unit() *
               ptx::exp2_approx(own.reference - totals.reference) *
               shared_key_factor<Config>(params_.problem.keys.cache);
    }
    Barrier::sync();
    paired ? partner.merge_and_store(sums) : store(item, sums);
    if (softmax.owns_line() && (!paired || partner.stores_totals()))
      store_line_totals(params_, item, seat_.first_line + softmax.own_line(), totals);
  }

  __device__ __forceinline__ void free_keys() {
    shared_.key_ring.empty[position_.stage].arrive();
    position_.advance(params_);
  }

  // All that can be known before the last tile. Until then a line's factor holds its sink.
  __device__ __forceinline__ void prepare_destination(const WorkItem& item, int own_line) const {
    const int32_t line = seat_.first_line + own_line;
    shared_.destinations[own_line] = {line_channels(params_, item, line), line_sink(params_, item, line)};
  }

  __device__ __forceinline__ void store(const WorkItem& item, const ValueSums<Config>& sums) const {
    if (item.slot != kNoSlot) {
      sums.visit_pairs(shared_.destinations, [](const OutputPair& pair) { pair.store<DType::kFloat32>(); });
    } else if (params_.problem.dtype == DType::kBFloat16) {
      sums.visit_pairs(shared_.destinations, [](const OutputPair& pair) { pair.store<DType::kBFloat16>(); });
    } else {
      sums.visit_pairs(shared_.destinations, [](const OutputPair& pair) { pair.store<DType::kFloat16>(); });
    }
  }

  const Params& params_;
  Storage<Config>& shared_;
  Seat seat_;
  TilePosition position_;
  uint32_t handover_parity_ = 0;
  Carry<Config::kTileKeys> carry_;
};

}  // namespace sparsemla::gpu::attention
