// append_pooled for aligned, gated pools of 4 index_fp8 keys, without overlap, norm or rotation.
//
// The address warp works out every address while the previous kernel still runs (PDL), so that the workers can load as
// soon as that kernel ends.
#include "backends/cuda/cache/addressing.cuh"
#include "backends/cuda/cache/kernels.h"
#include "backends/cuda/cache/pooling.cuh"
#include "backends/cuda/ptx/barrier.cuh"

namespace sparsemla::gpu::cache {
namespace {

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
    PoolMeans<kType> means;
    means.template add<true>(members_, kPool, [&](int member) {
      return StoredChunk<DType::kFloat32, kChannels>::template load<true>(shared.ape[member], channel);
    });
    const KeyWriter<kType, Runs<kChannels, 1, /*kAligned=*/true>> writer(rules, means.pooled(), channel / kChannels);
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

}  // namespace

bool suits_pooled4(const AppendPooledProblem& problem) {
  const Layout& layout = problem.cache.layout;
  return problem.kpool == kPool && problem.ape.data != nullptr && !problem.overlap && !problem.norm_rope.given() &&
         is_key(layout) && !is_plain_key(layout) && tokens_aligned(problem) && problem.cache.rows_aligned();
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

}  // namespace sparsemla::gpu::cache
