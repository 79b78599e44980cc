// Each share (pool_shares.h) is one row of threads. It writes its pool if that is complete, and its new tokens to the
// tail. This kernel takes any problem; append_fours.cu has a faster one for the usual kind.
#include "backends/cuda/cache/append_fours.h"
#include "backends/cuda/cache/kernels.h"
#include "backends/cuda/cache/pooling.cuh"
#include "backends/cuda/cache/row_threads.cuh"

namespace sparsemla::gpu::rowwise {
namespace {

// One thread's channels of one share. kType is that of the keys, the gates and the tail.
template <DType kType>
struct ShareChannels {
  static constexpr int kChannels = kChannelsOf<kType>;
  using AnyMember = Member<kType, /*kAligned=*/false>;
  using Means = PoolMeans<kType, /*kAligned=*/false>;

  ShareRows rows;
  uint32_t channel;

  __device__ __forceinline__ AnyMember load(int32_t position) const {
    return AnyMember::load(rows.source(position), channel);
  }

  // Takes the members from `done` on.
  template <bool kFirst>
  __device__ __forceinline__ void run_round(int32_t done, Means& means) const {
    const AppendPooledProblem& problem = rows.problem;
    AnyMember members[kRound];
#pragma unroll
    for (int next = 0; next < kRound; ++next) members[next] = load(rows.position_of(done + next));
    if (rows.reaches_tail()) {
#pragma unroll
      for (int next = 0; next < kRound; ++next) {
        if (!rows.is_remembered(done + next, problem.kpool)) continue;
        members[next].store(rows.in_tail(rows.share.first + done + next), channel);
      }
    }
    if (!rows.complete()) return;
    means.template add<kFirst>(members, problem.kpool - done, [&](int next) {
      return StoredChunk<DType::kFloat32, kChannels>::load(problem.ape.row(done + next), channel);
    });
  }

  __device__ __forceinline__ void run(Means& means) const {
    run_round<true>(0, means);
    for (int32_t done = kRound; done < rows.share.members; done += kRound) run_round<false>(done, means);
#pragma unroll 1
    for (int32_t member = 0; member < rows.replaced(); ++member) {
      const int32_t position = rows.replacement(member);
      load(position).store(rows.in_tail(position), channel);
    }
  }
};

// Left to choose how many blocks fit, ptxas spills registers to fit one more.
template <DType kType>
__global__ void __launch_bounds__(RowThreads::kBlockThreads, /*minBlocksPerMultiprocessor=*/3)
    append_pooled_kernel(const __grid_constant__ AppendPooledProblem problem, PoolShares shares, Divisor ring,
                         RowThreads threads, float hadamard_factor) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  const uint32_t member = threads.member();
  const ShareChannels<kType> own{{problem, ring, shares.at(problem, threads.row())}, member * kChannelsOf<kType>};
  EntryLookup lookup = own.rows.lookup();
  lookup.load();
  typename ShareChannels<kType>::Means means;
  if (own.rows.share.members > 0) own.run(means);
  const Destination destination = lookup.destination(problem.cache);
  if (!__any_sync(kAllLanes, destination.row != nullptr)) return;
  const WriteRules rules{problem.cache, problem.scale_rule, problem.hadamard, hadamard_factor};
  const auto writer = means.finish(rules, member);
  if (destination.row != nullptr) writer.store(rules, destination);
}

}  // namespace

Status append_pooled(const AppendPooledProblem& problem, const Launch& launch) {
  if (suits_append_fours(problem)) return append_fours(problem, launch);
  const PoolShares shares(problem);
  const int32_t width = problem.cache.layout.width();
  return with_float_type(problem.keys.dtype, [&](auto type) {
    const RowThreads threads(width / kChannelsOf<type()>);
    return launch_kernel<append_pooled_kernel<type()>>(launch, threads.grid(shares.count()), problem, shares,
                                                       Divisor(problem.ring), threads, hadamard_factor(width));
  });
}

}  // namespace sparsemla::gpu::rowwise
