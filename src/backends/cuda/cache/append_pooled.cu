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

namespace sparsemla::gpu::cache {
namespace {

// One thread's channels of one task. kType is that of the keys, the gates and the tail.
template <DType kType>
struct TaskChannels {
  static constexpr int kChannels = kChannelsOf<kType>;
  using AnyMember = Member<kType, /*kAligned=*/false>;
  using Means = PoolMeans<kType, /*kAligned=*/false>;

  TaskRows rows;
  uint32_t channel;

  __device__ __forceinline__ AnyMember load(int32_t position) const {
    return AnyMember::load(rows.source(position), channel);
  }

  // Takes the members from `done` on.
  template <bool kFirst>
  __device__ __forceinline__ void run_round(int32_t done, Means& means) const {
    const AppendPooledProblem& problem = rows.problem;
    AnyMember members[kRoundMembers];
#pragma unroll
    for (int next = 0; next < kRoundMembers; ++next) members[next] = load(rows.position_of(done + next));
    if (rows.reaches_tail()) {
#pragma unroll
      for (int next = 0; next < kRoundMembers; ++next) {
        if (!rows.is_saved_to_tail(done + next, problem.kpool)) continue;
        members[next].store(rows.in_tail(rows.task.first + done + next), channel);
      }
    }
    if (!rows.complete()) return;
    means.template add<kFirst>(members, problem.kpool - done, [&](int next) {
      return StoredChunk<DType::kFloat32, kChannels>::load(problem.ape.row(done + next), channel);
    });
  }

  __device__ __forceinline__ void run(Means& means) const {
    run_round<true>(0, means);
    for (int32_t done = kRoundMembers; done < rows.task.members; done += kRoundMembers) run_round<false>(done, means);
#pragma unroll 1
    for (int32_t member = 0; member < rows.replaced(); ++member) {
      const int32_t position = rows.replacement(member);
      load(position).store(rows.in_tail(position), channel);
    }
  }
};

// Without a minimum of CTAs for each SM, ptxas 13.0 spills registers to fit one more.
template <DType kType>
__global__ void __launch_bounds__(RowThreads::kCtaThreads, /*minBlocksPerMultiprocessor=*/3)
    append_pooled_kernel(const __grid_constant__ AppendPooledProblem problem, PoolTasks tasks, Divisor ring,
                         RowThreads threads, float hadamard_factor) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  const uint32_t thread_in_row = threads.thread_in_row();
  const TaskChannels<kType> own{{problem, ring, tasks.at(problem, threads.row())}, thread_in_row * kChannelsOf<kType>};
  EntryLookup lookup = own.rows.lookup();
  lookup.load();
  typename TaskChannels<kType>::Means means;
  if (own.rows.task.members > 0) own.run(means);
  const Destination destination = lookup.destination(problem.cache);
  if (!__any_sync(kAllLanes, destination.row != nullptr)) return;
  const WriteRules rules{problem.cache, problem.scale_rule, problem.hadamard, hadamard_factor};
  const auto writer = means.finish(rules, thread_in_row);
  if (destination.row != nullptr) writer.store(rules, destination);
}

constexpr int kPool = kRoundMembers;

// A task has at least four workers (32 channels in chunks of 8), so every CTA has all kMaxThreads threads.
using CtaBarrier = NamedBarrier<1, CtaRows::kMaxThreads>;

struct Params {
  AppendPooledProblem problem;
  PoolTasks tasks;
  Divisor ring;
  CtaRows rows;
  float hadamard_factor;
};

struct TaskPlan {
  TokenRows sources[kPool];           // All may be read, even in an empty task.
  TokenRows kept[kPool];              // Each member's place in the tail, or null. Set if `reaches_tail`.
  TokenRows replacements[kPool - 1];  // The tokens that overwrite the first sources, which are in the tail.
  Destination destination;
  int32_t replaced;
  bool reaches_tail;
};

struct Shared {
  TaskPlan plans[CtaRows::kMaxCtaRows];
  alignas(kLoadBytes) float ape[kPool][kMaxGroupChannels];
};

__device__ __forceinline__ void plan_task(const TaskRows& rows, TaskPlan& plan) {
  const PoolTask& task = rows.task;
  const AppendPooledProblem& problem = rows.problem;
  if (task.members == kPool && rows.is_new(task.first)) {
    TokenRows next = rows.in_arguments(task.first);
#pragma unroll
    for (TokenRows& source : plan.sources) {
      source = next;
      next = {next.key + problem.keys.strides[0], next.gate + problem.gates.strides[0]};
    }
  } else {
#pragma unroll 1
    for (int member = 0; member < kPool; ++member) {
      plan.sources[member] =
          task.members > 0 ? rows.source(rows.position_of(member)) : TokenRows{problem.keys.data, problem.gates.data};
    }
  }
  const bool reaches_tail = task.members > 0 && rows.reaches_tail();
  const int32_t replaced = rows.replaced();
  plan.reaches_tail = reaches_tail;
  plan.replaced = replaced;
#pragma unroll 1
  for (int member = 0; member < (reaches_tail ? kPool : 0); ++member) {
    plan.kept[member] = rows.is_saved_to_tail(member, kPool) ? rows.in_tail(task.first + member) : TokenRows{};
  }
#pragma unroll 1
  for (int member = 0; member < replaced; ++member)
    plan.replacements[member] = rows.in_arguments(rows.replacement(member));
}

// One lane of the address warp, which plans one task.
class AddressLane {
 public:
  __device__ __forceinline__ void plan(const Params& params, Shared& shared) {
    if (threadIdx.x >= params.rows.cta_rows()) return;
    const AppendPooledProblem& problem = params.problem;
    const int32_t index = params.rows.row_at(threadIdx.x);
    owner_ = params.tasks.owner_of(problem, index);
    tail_slot_ = tail_slot_of(problem, owner_.index);
    const TaskRows rows{problem, params.ring, params.tasks.at(problem, index, owner_, tail_slot_)};
    plan_task(rows, shared.plans[threadIdx.x]);
    lookup_ = rows.lookup();
  }

  // Loads what may be read only after pdl_wait. Returns whether the values that the plan was made from are unchanged.
  __device__ __forceinline__ bool confirm(const Params& params, Shared& shared) {
    using Biases = StoredChunk<DType::kFloat32, kMaxGroupChannels / kWarpSize>;
    const AppendPooledProblem& problem = params.problem;
    const uint32_t channel = threadIdx.x * Biases::kWords & (problem.cache.layout.quantized.channels - 1);
    lookup_.load();
    Biases biases[kPool];
#pragma unroll
    for (int member = 0; member < kPool; ++member)
      biases[member] = Biases::load<true>(problem.ape.row(member), channel);
    const bool same_slot = tail_slot_of(problem, owner_.index) == tail_slot_;
    const bool same_owner = owner_.is_unchanged(problem.batch);
#pragma unroll
    for (int member = 0; member < kPool; ++member)
      biases[member].store<true>(shared.ape[member], threadIdx.x * Biases::kWords);
    shared.plans[threadIdx.x].destination = lookup_.destination(problem.cache);
    return (same_slot && same_owner) || threadIdx.x >= params.rows.cta_rows();
  }

 private:
  Owner owner_;
  int32_t tail_slot_ = 0;
  EntryLookup lookup_;
};

template <DType kType>
class Worker {
 public:
  __device__ __forceinline__ void load(const TaskPlan& plan, uint32_t channel) {
#pragma unroll
    for (int member = 0; member < kPool; ++member)
      members_[member] = AlignedMember::load(plan.sources[member], channel);
  }

  __device__ __forceinline__ void store(const Params& params, const Shared& shared, const TaskPlan& plan,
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

  __device__ __forceinline__ void store_pool(const Params& params, const Shared& shared, const TaskPlan& plan,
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

// There are two barriers: after the plans are written, and after they are confirmed. If one is stale, the whole CTA
// starts again.
template <DType kType>
__global__ void __launch_bounds__(CtaRows::kMaxThreads, /*minBlocksPerMultiprocessor=*/6)
    append_pooled4_kernel(const __grid_constant__ Params params) {
  __shared__ Shared shared;
  const CtaRows& rows = params.rows;
  if (rows.is_address_warp()) {
#pragma unroll 1
    for (bool is_final = false;; is_final = true) {
      AddressLane lane;
      lane.plan(params, shared);
      __syncwarp();
      CtaBarrier::sync();
      ptx::pdl_wait();
      ptx::pdl_launch_dependents();
      const bool valid = lane.confirm(params, shared);
      __syncwarp();
      if (!CtaBarrier::sync_any(!valid && !is_final)) return;
    }
  }
  const uint32_t channel = rows.thread_in_row() * kChannelsOf<kType>;
  const TaskPlan& plan = shared.plans[rows.local_row()];
  Worker<kType> worker;
#pragma unroll 1
  do {
    CtaBarrier::sync();
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
    worker.load(plan, channel);
  } while (CtaBarrier::sync_any(false));
  worker.store(params, shared, plan, channel);
}

// Pools of 4, and rows that start at multiples of 16 bytes.
bool suits_pooled4(const AppendPooledProblem& problem) {
  const bool ape_aligned =
      (reinterpret_cast<uintptr_t>(problem.ape.data) | problem.ape.stride * sizeof(float)) % kLoadBytes == 0;
  return problem.kpool == kPool && ape_aligned && rows_aligned(problem.keys) && rows_aligned(problem.gates) &&
         rows_aligned(problem.tail) && problem.cache.rows_aligned();
}

Status append_pooled4(const AppendPooledProblem& problem, const Launch& launch) {
  const PoolTasks tasks(problem);
  const int32_t width = problem.cache.layout.width();
  return with_float_type(problem.keys.dtype, [&](auto type) {
    const Params params{problem, tasks, Divisor(problem.ring), CtaRows(width / kChannelsOf<type()>),
                        hadamard_factor(width)};
    return launch_kernel<append_pooled4_kernel<type()>>(launch, params.rows.grid(tasks.count()), params);
  });
}

}  // namespace

Status append_pooled(const AppendPooledProblem& problem, const Launch& launch) {
  if (suits_pooled4(problem)) return append_pooled4(problem, launch);
  const PoolTasks tasks(problem);
  const int32_t width = problem.cache.layout.width();
  return with_float_type(problem.keys.dtype, [&](auto type) {
    const RowThreads threads(width / kChannelsOf<type()>);
    return launch_kernel<append_pooled_kernel<type()>>(launch, threads.grid(tasks.count()), problem, tasks,
                                                       Divisor(problem.ring), threads, hadamard_factor(width));
  });
}

}  // namespace sparsemla::gpu::cache
