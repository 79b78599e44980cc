// The two squads that turn each tile's logits into probs, a few Q rows a warp, and then add its values, each role to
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
class PvConsumer {
  using Header = TileHeader<Config::kTileKeys>;
  using Barrier = PvBarrier<Config>;

 public:
  __device__ __forceinline__ PvConsumer(const Params& params, Storage<Config>& shared)
      : params_(params), shared_(shared), coord_(thread_coord<Config>(params)) {}

  // An item's result is stored after the next item's queries are converted, so that the QK consumers can start
  // meanwhile.
  __device__ __forceinline__ void run() {
    const WorkPartition& partition = params_.partition;
    pdl_wait_unless_warming_up(coord_);
    Softmax<Config> softmax(shared_, coord_);
    PvMma<Config> pv(coord_);
    for (uint32_t done = 0;; ++done) {
      const WorkItem& finished = shared_.pv_items[(done + 1) % 2];
      WorkItem& started = shared_.pv_items[done % 2];
      coord_ = thread_coord<Config>(params_);
      const WorkItem next =
          done == 0 ? partition.first_item(coord_.cta_group) : partition.next_item(coord_.cta_group, finished);
      if (threadIdx.x == 0) started = next;
      if (next) take_queries(next);
      if (done > 0) finish(finished, softmax, pv);
      if (!next) return;
      Barrier::sync();
      coord_ = thread_coord<Config>(params_);
      // With 64 Q rows, only the PV consumers of mixed values are given a register to spare.
      if constexpr (Config::kQRows < 64 || Config::kPlainValues) coord_ = with_pinned_lane(coord_);
      softmax.start();
      two_level_ = {};
      pv.clear();
      if (softmax.owns_q_row()) prepare_output_row(started, softmax.own_q_row());
      add_tiles(softmax, pv);
    }
  }

 private:
  // The QK consumers have passed these stages on, so they are done with the last item's queries.
  __device__ __forceinline__ void take_queries(const WorkItem& item) {
    constexpr int kWarpQRows = Config::kStageQRows / Config::kPvWarps;
    const int warp = coord_.role * Config::kRoleWarps + coord_.warp;
    const int q_rows = item.tokens * params_.problem.heads - coord_.first_q_row;
#pragma unroll 1
    for (int first = warp * kWarpQRows; first < Config::kQRows; first += Config::kStageQRows) {
      const std::byte* own = shared_.warp_rows(params_, position_, warp / kPvConsumers) +
                             warp % kPvConsumers * kWarpQRows * Config::kQRowBytes;
      shared_.scored[position_.stage].wait(position_.phase);
      convert_queries<Config, kWarpQRows>(params_, shared_, first, coord_.lane, [&](int q_row) {
        const std::byte* latent = own + (q_row - first) * Config::kQRowBytes;
        return q_row < q_rows ? QueryFragment<Config>::read(latent, latent + 2 * kMlaHead.value_width, coord_.lane)
                              : QueryFragment<Config>();
      });
      free_keys();
    }
    Config::Traits::publish_operands();
    shared_.queries_converted.arrive();
  }

  __device__ __forceinline__ void add_tiles(Softmax<Config>& softmax, PvMma<Config>& pv) {
    uint32_t flags = 0;
    do {
      // Keeps the compiler from holding all that follows from the lane in registers.
      if constexpr (Config::kCrowded) ptx::make_opaque(coord_.lane);
      shared_.scored[position_.stage].wait(position_.phase);
      flags = shared_.tile_flags(position_.stage);
      if ((flags & Header::kSomeKeySeen) != 0) {
        add_tile(softmax, pv);
      } else {
        free_keys();
      }
    } while ((flags & Header::kLastOfItem) == 0);
  }

  __device__ __forceinline__ void add_tile(Softmax<Config>& softmax, PvMma<Config>& pv) {
    const bool moved = softmax.compute_probs(params_, handover_parity_, two_level_);
    handover_parity_ ^= 1;
    const auto rows = [&](int warp) { return shared_address(shared_.warp_rows(params_, position_, warp)); };
    pv.add({{rows(0), rows(2)}, shared_address(shared_.probs), shared_.group_scales[position_.stage]}, [&] {
      if (__builtin_expect(Barrier::sync_any(moved), 0)) pv.rescale(params_, two_level_, shared_.rescalings);
    });
    two_level_.count_tile();
    // The values are in registers by now, so their stage need not wait for the last MMAs.
    free_keys();
    pv.wait_mmas();
  }

  __device__ __forceinline__ void finish(const WorkItem& item, Softmax<Config>& softmax, PvMma<Config>& pv) const {
    if (two_level_.was_used()) {
      pv.add_outer_acc(params_);
      softmax.add_outer_acc(params_);
    }
    const bool paired = Config::Traits::kClusters && params_.paired;
    const ClusterCombine<Config> combine(params_, shared_, coord_);
    const SoftmaxState own = softmax.finish();
    const SoftmaxState state = paired ? combine.combine_states(own, softmax.owns_q_row(), softmax.own_q_row()) : own;
    if (softmax.owns_q_row()) {
      float& factor = shared_.output_rows[softmax.own_q_row()].factor;
      factor = output_factor(factor, state) * Softmax<Config>::acc_unit() *
               ptx::exp2_approx(own.row_max - state.row_max) * shared_key_factor<Config>(params_.problem.keys.cache);
    }
    Barrier::sync();
    paired ? combine.combine_and_store(pv) : store(item, pv);
    if (softmax.owns_q_row() && (!paired || combine.stores_lse()))
      store_softmax_state(params_, item, coord_.first_q_row + softmax.own_q_row(), state);
  }

  __device__ __forceinline__ void free_keys() {
    shared_.key_ring.empty[position_.stage].arrive();
    position_.advance(params_);
  }

  // All that can be known before the last tile. Until then a Q row's factor holds its sink.
  __device__ __forceinline__ void prepare_output_row(const WorkItem& item, int own_q_row) const {
    const int32_t q_row = coord_.first_q_row + own_q_row;
    shared_.output_rows[own_q_row] = {output_channels(params_, item, q_row), output_sink(params_, item, q_row)};
  }

  __device__ __forceinline__ void store(const WorkItem& item, const PvMma<Config>& pv) const {
    if (item.partial != kNoPartial) {
      pv.visit_pairs(shared_.output_rows, [](const OutputPair& pair) { pair.store<DType::kFloat32>(); });
    } else if (params_.problem.dtype == DType::kBFloat16) {
      pv.visit_pairs(shared_.output_rows, [](const OutputPair& pair) { pair.store<DType::kBFloat16>(); });
    } else {
      pv.visit_pairs(shared_.output_rows, [](const OutputPair& pair) { pair.store<DType::kFloat16>(); });
    }
  }

  const Params& params_;
  Storage<Config>& shared_;
  ThreadCoord coord_;
  TilePosition position_;
  uint32_t handover_parity_ = 0;
  TwoLevelAcc<Config::kTileKeys> two_level_;
};

}  // namespace sparsemla::gpu::attention
