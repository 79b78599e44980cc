// A task (pool_tasks.h) writes its pool to the cache if the pool is complete, and its new tokens to the tail.
//
// The first kernel takes any problem, and each of its threads finds its own task. The second is for aligned pools of 4.
// Its address warp works out every address while the previous kernel still runs (PDL), so that the workers can load as
// soon as that kernel ends.
#include "backends/cuda/cache/addressing.cuh"
#include "backends/cuda/cache/kernels.h"
#include "backends/cuda/cache/pooling.cuh"
#include "backends/cuda/primitives/row_threads.cuh"
#include "backends/cuda/ptx/barrier.cuh"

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

constexpr int kPool = kRound;

// A share has at least four workers, so every block has all its threads.
using Meeting = NamedBarrier<1, PlannedRows::kMostThreads>;

struct Params {
  AppendPooledProblem problem;
  PoolShares shares;
  Divisor ring;
  PlannedRows rows;
  float hadamard_factor;
};

struct SharePlan {
  TokenRows sources[kPool];           // All may be read, even in an empty share.
  TokenRows kept[kPool];              // Each member's place in the tail, or null. Set if `reaches_tail`.
  TokenRows replacements[kPool - 1];  // The tokens that overwrite the first sources, which are in the tail.
  Destination destination;
  int32_t replaced;
  bool reaches_tail;
};

struct Shared {
  SharePlan plans[PlannedRows::kMostRows];
  alignas(kLoadBytes) float ape[kPool][kWidestGroup];
};

__device__ __forceinline__ void plan_share(const ShareRows& rows, SharePlan& plan) {
  const PoolShare& share = rows.share;
  const AppendPooledProblem& problem = rows.problem;
  if (share.members == kPool && rows.is_new(share.first)) {
    TokenRows next = rows.in_arguments(share.first);
#pragma unroll
    for (TokenRows& source : plan.sources) {
      source = next;
      next = {next.key + problem.keys.strides[0], next.gate + problem.gates.strides[0]};
    }
  } else {
#pragma unroll 1
    for (int member = 0; member < kPool; ++member) {
      plan.sources[member] =
          share.members > 0 ? rows.source(rows.position_of(member)) : TokenRows{problem.keys.data, problem.gates.data};
    }
  }
  const bool reaches_tail = share.members > 0 && rows.reaches_tail();
  const int32_t replaced = rows.replaced();
  plan.reaches_tail = reaches_tail;
  plan.replaced = replaced;
#pragma unroll 1
  for (int member = 0; member < (reaches_tail ? kPool : 0); ++member) {
    plan.kept[member] = rows.is_remembered(member, kPool) ? rows.in_tail(share.first + member) : TokenRows{};
  }
#pragma unroll 1
  for (int member = 0; member < replaced; ++member)
    plan.replacements[member] = rows.in_arguments(rows.replacement(member));
}

// One lane of the planner, with one share.
class Planner {
 public:
  __device__ __forceinline__ void plan(const Params& params, Shared& shared) {
    if (threadIdx.x >= params.rows.block_rows()) return;
    const AppendPooledProblem& problem = params.problem;
    const int32_t index = params.rows.row_at(threadIdx.x);
    owner_ = params.shares.owner_of(problem, index);
    tail_slot_ = tail_slot_of(problem, owner_.words.index);
    const ShareRows rows{problem, params.ring, params.shares.at(problem, index, owner_.words, tail_slot_)};
    plan_share(rows, shared.plans[threadIdx.x]);
    lookup_ = rows.lookup();
  }

  // Loads what must wait for earlier kernels. Returns whether they have left the plan's premises as they were.
  __device__ __forceinline__ bool confirm(const Params& params, Shared& shared) {
    using Biases = StoredChunk<DType::kFloat32, kWidestGroup / kWarpSize>;
    const AppendPooledProblem& problem = params.problem;
    const uint32_t channel = threadIdx.x * Biases::kWords & (problem.cache.layout.quantized.channels - 1);
    lookup_.load();
    Biases biases[kPool];
#pragma unroll
    for (int member = 0; member < kPool; ++member)
      biases[member] = Biases::load<true>(problem.ape.row(member), channel);
    const bool same_slot = tail_slot_of(problem, owner_.words.index) == tail_slot_;
    const bool same_owner = owner_.still_holds(problem.batch);
#pragma unroll
    for (int member = 0; member < kPool; ++member)
      biases[member].store<true>(shared.ape[member], threadIdx.x * Biases::kWords);
    shared.plans[threadIdx.x].destination = lookup_.destination(problem.cache);
    return (same_slot && same_owner) || threadIdx.x >= params.rows.block_rows();
  }

 private:
  Owner owner_;
  int32_t tail_slot_ = 0;
  EntryLookup lookup_;
};

template <DType kType>
class Worker {
 public:
  __device__ __forceinline__ void load(const SharePlan& plan, uint32_t channel) {
#pragma unroll
    for (int member = 0; member < kPool; ++member)
      members_[member] = AlignedMember::load(plan.sources[member], channel);
  }

  __device__ __forceinline__ void store(const Params& params, const Shared& shared, const SharePlan& plan,
                                        uint32_t channel) const {
    if (plan.reaches_tail) {
#pragma unroll
      for (int member = 0; member < kPool; ++member) {
        if (const TokenRows kept = plan.kept[member]; kept.key != nullptr) members_[member].store(kept, channel);
      }
    }
    if (__any_sync(kAllLanes, plan.destination.row != nullptr)) store_pool(params, shared, plan, channel);
#pragma unroll 1
    for (int member = 0; member < plan.replaced; ++member) {
      AlignedMember::load(plan.replacements[member], channel).store(plan.sources[member], channel);
    }
  }

 private:
  static constexpr int kChannels = kChannelsOf<kType>;
  using AlignedMember = Member<kType, /*kAligned=*/true>;

  __device__ __forceinline__ void store_pool(const Params& params, const Shared& shared, const SharePlan& plan,
                                             uint32_t channel) const {
    const AppendPooledProblem& problem = params.problem;
    const WriteRules rules{problem.cache, problem.scale_rule, problem.hadamard, params.hadamard_factor};
    PoolMeans<kType, /*kAligned=*/true> means;
    means.template add<true>(members_, kPool, [&](int member) {
      return StoredChunk<DType::kFloat32, kChannels>::template load<true>(shared.ape[member], channel);
    });
    const auto writer = means.finish(rules, channel / kChannels);
    if (const Destination destination = plan.destination; destination.row != nullptr) writer.store(rules, destination);
  }

  AlignedMember members_[kPool];
};

// The threads meet twice: when the plans are there, and when they are confirmed. If one is not, all start again.
template <DType kType>
__global__ void __launch_bounds__(PlannedRows::kMostThreads, /*minBlocksPerMultiprocessor=*/6)
    append_fours_kernel(const __grid_constant__ Params params) {
  __shared__ Shared shared;
  const PlannedRows& rows = params.rows;
  if (rows.is_planner()) {
#pragma unroll 1
    for (bool settled = false;; settled = true) {
      Planner planner;
      planner.plan(params, shared);
      __syncwarp();
      Meeting::sync();
      ptx::pdl_wait();
      ptx::pdl_launch_dependents();
      const bool holds = planner.confirm(params, shared);
      __syncwarp();
      if (!Meeting::sync_any(!holds && !settled)) return;
    }
  }
  const uint32_t channel = rows.member() * kChannelsOf<kType>;
  const SharePlan& plan = shared.plans[rows.place()];
  Worker<kType> worker;
#pragma unroll 1
  do {
    Meeting::sync();
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
    worker.load(plan, channel);
  } while (Meeting::sync_any(false));
  worker.store(params, shared, plan, channel);
}

bool suits_append_fours(const AppendPooledProblem& problem) {
  const bool ape_aligned =
      (reinterpret_cast<uintptr_t>(problem.ape.data) | problem.ape.stride * sizeof(float)) % kLoadBytes == 0;
  return problem.kpool == kPool && ape_aligned && rows_aligned(problem.keys) && rows_aligned(problem.gates) &&
         rows_aligned(problem.tail) && problem.cache.rows_aligned();
}

Status append_fours(const AppendPooledProblem& problem, const Launch& launch) {
  const PoolShares shares(problem);
  const int32_t width = problem.cache.layout.width();
  return with_float_type(problem.keys.dtype, [&](auto type) {
    const Params params{problem, shares, Divisor(problem.ring), PlannedRows(width / kChannelsOf<type()>),
                        hadamard_factor(width)};
    return launch_kernel<append_fours_kernel<type()>>(launch, params.rows.grid(shares.count()), params);
  });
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
