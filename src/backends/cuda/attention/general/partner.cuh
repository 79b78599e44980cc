// Where a row is cut in two, its CTAs form a cluster and combine their splits themselves. Each keeps the channels of
// one role, so the f32 accumulators cross between the CTAs once and never go to memory.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/value_sums.cuh"
#include "backends/cuda/attention/totals.cuh"
#include "backends/cuda/ptx/math.cuh"

namespace sparsemla::gpu::attention {

// For the PV consumers, once their CTA's only item has no more tiles.
template <class Config>
class ClusterCombine {
 public:
  __device__ __forceinline__ ClusterCombine(const Params& params, Storage<Config>& shared, const ThreadCoord& coord)
      : params_(params), shared_(shared), coord_(coord), cluster_{Cluster::current().rank, 2} {}

  // Where the thread owns a Q row, returns the totals of both splits.
  __device__ __forceinline__ SoftmaxState combine_states(const SoftmaxState& own, bool owns_q_row, int q_row) const {
    cluster_.await_start();
    PvBarrier<Config>::sync();  // The totals also tell the partner that this CTA's ring is free.
    if (!owns_q_row) return {};
    shared_.state_mailbox.send(cluster_, other_rank(), &shared_.peer_states[q_row], own);
    shared_.state_mailbox.await_expected();
    const SoftmaxState other = shared_.peer_states[q_row];
    const float row_max = fmaxf(own.row_max, other.row_max);
    // Not fused, so that both CTAs get the same bits.
    const auto row_sum_of = [&](const SoftmaxState& split) {
      return __fmul_rn(split.row_sum, ptx::exp2_approx(split.row_max - row_max));
    };
    return {row_max, row_sum_of(own) + row_sum_of(other), fmaxf(own.max_logit, other.max_logit)};
  }

  __device__ __forceinline__ bool stores_lse() const { return cluster_.rank == 0; }

  // After a barrier among the PV consumers. The destinations' factors must be those of this CTA's split.
  __device__ __forceinline__ void combine_and_store(const PvMma<Config>& pv) const {
    if (coord_.role != cluster_.rank) {
      pv.visit_pairs(shared_.output_rows, [&](const OutputPair& pair) {
        shared_.acc_mailbox.send(cluster_, other_rank(), &crossing(pair), pair.values);
      });
      return;
    }
    shared_.acc_mailbox.await_expected();
    params_.problem.dtype == DType::kBFloat16 ? store<DType::kBFloat16>(pv) : store<DType::kFloat16>(pv);
  }

 private:
  __device__ __forceinline__ float2& crossing(const OutputPair& pair) const {
    return reinterpret_cast<float2*>(
        shared_.ring(params_))[(pair.number * Config::kRoleWarps + coord_.warp) * kWarpSize + coord_.lane];
  }

  template <DType kType>
  __device__ __forceinline__ void store(const PvMma<Config>& pv) const {
    pv.visit_pairs(shared_.output_rows, [&](OutputPair pair) {
      const float2 other = crossing(pair);
      pair.values = {pair.values.x + other.x, pair.values.y + other.y};
      pair.store<kType>();
    });
  }

  __device__ __forceinline__ uint32_t other_rank() const { return cluster_.rank ^ 1; }

  const Params& params_;
  Storage<Config>& shared_;
  const ThreadCoord& coord_;
  const Cluster cluster_;
};

}  // namespace sparsemla::gpu::attention
