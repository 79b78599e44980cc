// Where a row is cut in two, its blocks form a cluster and merge their parts themselves. Each keeps the channels of
// one squad, so the f32 sums cross between the blocks once and never go to memory.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/value_sums.cuh"
#include "backends/cuda/attention/totals.cuh"
#include "backends/cuda/ptx/math.cuh"

namespace sparsemla::gpu::attention {

// For the adders, once their block's only item has no more tiles.
template <class Config>
class Partner {
 public:
  __device__ __forceinline__ Partner(const Params& params, Storage<Config>& shared, const Seat& seat)
      : params_(params), shared_(shared), seat_(seat), team_{Cluster::current().rank, 2} {}

  // Where the thread owns a line, returns the totals of both parts.
  __device__ __forceinline__ SoftmaxTotals merge_totals(const SoftmaxTotals& own, bool owns_line, int line) const {
    team_.await_start();
    AddersBarrier<Config>::sync();  // The totals also tell the partner that this block's ring is free.
    if (!owns_line) return {};
    shared_.totals_mailbox.send(team_, other_rank(), &shared_.partner_totals[line], own);
    shared_.totals_mailbox.await_expected();
    const SoftmaxTotals other = shared_.partner_totals[line];
    const float reference = fmaxf(own.reference, other.reference);
    // Not fused, so that both blocks get the same bits.
    const auto mass_of = [&](const SoftmaxTotals& part) {
      return __fmul_rn(part.mass, ptx::exp2_approx(part.reference - reference));
    };
    return {reference, mass_of(own) + mass_of(other), fmaxf(own.peak, other.peak)};
  }

  __device__ __forceinline__ bool stores_totals() const { return team_.rank == 0; }

  // After a barrier among the adders. The destinations' factors must be those of this block's part.
  __device__ __forceinline__ void merge_and_store(const ValueSums<Config>& sums) const {
    if (seat_.squad != team_.rank) {
      sums.visit_pairs(shared_.destinations, [&](const OutputPair& pair) {
        shared_.sums_mailbox.send(team_, other_rank(), &crossing(pair), pair.values);
      });
      return;
    }
    shared_.sums_mailbox.await_expected();
    params_.problem.dtype == DType::kBFloat16 ? store<DType::kBFloat16>(sums) : store<DType::kFloat16>(sums);
  }

 private:
  __device__ __forceinline__ float2& crossing(const OutputPair& pair) const {
    return reinterpret_cast<float2*>(
        shared_.ring(params_))[(pair.number * Config::kSquadWarps + seat_.warp) * kWarpSize + seat_.lane];
  }

  template <DType kType>
  __device__ __forceinline__ void store(const ValueSums<Config>& sums) const {
    sums.visit_pairs(shared_.destinations, [&](OutputPair pair) {
      const float2 other = crossing(pair);
      pair.values = {pair.values.x + other.x, pair.values.y + other.y};
      pair.store<kType>();
    });
  }

  __device__ __forceinline__ uint32_t other_rank() const { return team_.rank ^ 1; }

  const Params& params_;
  Storage<Config>& shared_;
  const Seat& seat_;
  const Cluster team_;
};

}  // namespace sparsemla::gpu::attention
