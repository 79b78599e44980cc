// The kernel of every call with a norm or a rotation. A task is one row of append, or a few heads of one token.
//
// A task's angles lie behind its position. So that they take no second trip to memory, the address warp reads the
// position before pdl_wait, and the workers load those angles together with their rows. Meanwhile it reads the position
// again, and a worker whose position the previous kernel has changed loads its angles once more.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "backends/cuda/cache/append_lookup.cuh"
#include "backends/cuda/cache/norm_rope.cuh"
#include "backends/cuda/cache/quantize.cuh"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "core/divisor.h"

namespace sparsemla::gpu::cache {

static_assert(kMinRowLanes * CtaRows::kMaxCtaRows >= CtaRows::kMaxWorkers, "the barriers count on a full CTA");

template <class Problem>
struct PrepareParams {
  Problem problem;
  CtaRows rows;  // Its rows are the tasks.
  int32_t tasks;
  Divisor tasks_per_row;
  int lanes;  // Of a task.
  float requests_per_row;
  float norm_share;
  float hadamard_factor;
};

// Spare lanes and workers repeat the last task and store nothing, so that they need no path of their own.
struct TaskIndex {
  int32_t row;
  int32_t in_row;
  bool exists;

  template <class Problem>
  __device__ __forceinline__ static TaskIndex at(const PrepareParams<Problem>& params, uint32_t local) {
    const int32_t wanted = params.rows.row_at(local);
    const int32_t task = min(wanted, params.tasks - 1);
    if constexpr (std::is_same_v<Problem, AppendProblem>) return {task, 0, wanted == task};
    return {params.tasks_per_row.quotient(task), params.tasks_per_row.remainder(task), wanted == task};
  }
};

// A Pattern says which calls a kernel takes. `constant` returns the view with what they share as constants, which takes
// about a third off a worker's instructions. Only the bf16 calls of known models have patterns of their own.
struct AnyPattern {
  __device__ __forceinline__ static const NormRopeView& constant(const NormRopeView& view) { return view; }
};

// RMSNorm of the 512 latent channels without a bias, and interleaved pairs if there is a rotation.
struct LatentPattern {
  static constexpr int32_t kWidth = kMlaHead.value_width;

  static bool matches(const NormRopeView& view) {
    const auto& [norm, rotation] = view;
    return norm.channels.begin == 0 && norm.channels.end == kWidth && !norm.centered && norm.bias.data == nullptr &&
           (rotation.interleaved || !rotation.given());
  }

  __device__ __forceinline__ static NormRopeView constant(NormRopeView view) {
    view.norm.channels = {0, kWidth};
    view.norm.centered = false;
    view.norm.bias.data = nullptr;
    view.rotation.interleaved = true;
    return view;
  }
};

// An index key or query of 128 channels, with a norm of all of them or without one. The rotation lies in one half.
template <bool kHasNorm>
struct IndexPattern {
  static constexpr int32_t kWidth = 128;
  static constexpr int32_t kNormWidth = kHasNorm ? kWidth : 0;

  static bool matches(const NormRopeView& view, int32_t width) {
    return width == kWidth && view.norm.channels.size() == kNormWidth && view.rotation.channels.size() <= kWidth / 2;
  }

  __device__ __forceinline__ static NormRopeView constant(NormRopeView view) {
    view.norm.channels = {0, kNormWidth};
    return view;
  }
};

template <class Pattern>
inline constexpr bool kIsSpecial = !std::is_same_v<Pattern, AnyPattern>;

// All that a worker needs to apply the norm and the rotation.
template <int kMaxWidth>
struct Preparation {
  const NormRopeView& view;
  float norm_share;
  const NormTable<kMaxWidth>& table;
  const Angles& angles;

  template <int kPartialSums = 1, DType kType, int kRuns>
  __device__ __forceinline__ void apply(const LaneRuns<kRuns>& own, const StoredRun<kType> (&stored)[kRuns],
                                        Run (&runs)[kRuns]) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      runs[run] = stored[run].unpack();
#pragma unroll
      for (float& value : runs[run].values)
        asm volatile("" : "+f"(value));  // Or nvcc 13.0 unpacks again in each branch.
    }
    if (view.norm.given()) normalize<kPartialSums>(view.norm, norm_share, table, own, runs);
    if (!view.rotation.given()) return;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if ((own.rotated_bit >> run & 1) != 0) angles.rotate(view.rotation, runs[run]);
    }
  }
};

struct TaskPlans {
  int32_t early_table_rows[CtaRows::kMaxCtaRows];
  int32_t table_rows[CtaRows::kMaxCtaRows];
  Destination destinations[CtaRows::kMaxCtaRows];  // Of append.
};

using EarlyBarrier = NamedBarrier<1, CtaRows::kMaxThreads>;
using ConfirmedBarrier = NamedBarrier<2, CtaRows::kMaxThreads>;

// Plans a task after pdl_wait. Returns whether `owner` still holds. The loads come first, so that they overlap.
template <class Problem>
__device__ __forceinline__ bool confirm_plan(const Problem& problem, const TaskIndex& task, const Owner& owner,
                                             TaskPlans& plans) {
  const BatchView& batch = problem.batch;
  const bool has_owner = batch.requests > 0;
  const RequestWords now{ptx::load_or(has_owner, batch.row_offsets + owner.index, 0),
                         ptx::load_or(has_owner, batch.row_offsets + owner.index + 1, 0),
                         ptx::load_or(has_owner, batch.cache_lengths + owner.index, 0)};
  const Token token = BatchView::token_in(owner.request(batch), task.row);
  if constexpr (std::is_same_v<Problem, AppendProblem>) {
    AppendLookup lookup(problem, token, task.row);
    lookup.load(problem);
    plans.table_rows[threadIdx.x] = problem.norm_rope.rotation.table_row(batch, token, task.row);
    plans.destinations[threadIdx.x] = task.exists ? lookup.destination(problem) : Destination{};
  } else {
    plans.table_rows[threadIdx.x] = problem.norm_rope.rotation.table_row(batch, token, task.row);
  }
  return !has_owner || (owner.proven && now.differences(owner.words) == 0);
}

template <class Problem>
__device__ __forceinline__ void run_address_warp(const PrepareParams<Problem>& params, TaskPlans& plans) {
  const Problem& problem = params.problem;
  const BatchView& batch = problem.batch;
  const TaskIndex task = TaskIndex::at(params, min(threadIdx.x, params.rows.cta_rows() - 1));
  Owner owner = owner_of_row(batch, task.row, params.requests_per_row);
  const Token token = BatchView::token_in(owner.request(batch), task.row);
  plans.early_table_rows[threadIdx.x] = problem.norm_rope.rotation.table_row(batch, token, task.row);
  __syncwarp();
  EarlyBarrier::arrive();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (__builtin_expect(!confirm_plan(problem, task, owner, plans), 0)) {
    confirm_plan(problem, task, owner_of_row(batch, task.row, params.requests_per_row), plans);
  }
  __syncwarp();
  ConfirmedBarrier::sync();
}

// A Worker's constructor only computes addresses, `load` starts its loads, and `finish` does the rest. Its kLanes
// is 0 if a task's lanes are known only at run time.
template <class Worker>
__global__ void __launch_bounds__(CtaRows::kMaxThreads, Worker::kMinCtasPerSm)
    prepare_kernel(const __grid_constant__ PrepareParams<typename Worker::Problem> params) {
  __shared__ TaskPlans plans;
  __shared__ NormTable<Worker::kMaxWidth> table;
  const CtaRows& rows = params.rows;
  if (rows.is_address_warp()) return run_address_warp(params, plans);

  const NormRopeView& view = Worker::Pattern::constant(params.problem.norm_rope);
  const int lanes = Worker::kLanes > 0 ? Worker::kLanes : params.lanes;
  const uint32_t local = Worker::kLanes > 0 ? (threadIdx.x - kWarpSize) / max_of(Worker::kLanes, 1) : rows.local_row();
  Worker worker(params, TaskIndex::at(params, local), lanes, static_cast<int>(threadIdx.x) & (lanes - 1));
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  worker.load(params.problem);
  __syncwarp();
  EarlyBarrier::sync();
  const int32_t early_table_row = plans.early_table_rows[local];
  Angles angles;
  angles.load(view.rotation, early_table_row, worker.rotated_channel());
  table.template fill<CtaRows::kMaxWorkers>(view.norm, static_cast<int>(threadIdx.x) - kWarpSize);
  __syncwarp();
  ConfirmedBarrier::sync();
  if (const int32_t table_row = plans.table_rows[local]; __builtin_expect(table_row != early_table_row, 0)) {
    angles.load(view.rotation, table_row, worker.rotated_channel());
  }
  worker.finish(params, Preparation<Worker::kMaxWidth>{view, params.norm_share, table, angles},
                plans.destinations[local]);
}

template <class Worker>
Status launch_prepare(const typename Worker::Problem& problem, const Launch& launch, int32_t width,
                      int32_t tasks_per_row = 1) {
  const auto runs = static_cast<int>(std::bit_ceil(static_cast<unsigned>(width / kRunChannels)));
  const int lanes = Worker::kLanes > 0 ? Worker::kLanes : std::clamp(runs, kMinRowLanes, kWarpSize);
  const PrepareParams<typename Worker::Problem> params{
      .problem = problem,
      .rows = CtaRows(lanes),
      .tasks = problem.rows * tasks_per_row,
      .tasks_per_row = Divisor(tasks_per_row),
      .lanes = lanes,
      .requests_per_row = static_cast<float>(problem.batch.requests) / static_cast<float>(problem.rows),
      .norm_share = 1.0F / static_cast<float>(max_of(problem.norm_rope.norm.channels.size(), 1)),
      .hadamard_factor = hadamard_factor(width)};
  return launch_kernel<prepare_kernel<Worker>>(launch, params.rows.grid(params.tasks), params);
}

// An index key or query after the Hadamard transform, if that is asked for, as one scale group.
template <class Problem, int kRuns>
__device__ __forceinline__ Quantized<kRuns * kRunChannels> quantized_head(const PrepareParams<Problem>& params,
                                                                          const LaneRuns<kRuns>& own,
                                                                          const Run (&runs)[kRuns]) {
  const int32_t width = own.lanes * kRuns * kRunChannels;
  StoredChunk<DType::kFloat32, kRuns * kRunChannels> values;
  memcpy(values.words, runs, sizeof(runs));
  float headroom = 1.0F;  // Only fp16 needs any.
  if (params.problem.hadamard) values = rotated<kRuns>(values, width, params.hadamard_factor, headroom);
  return quantized(values, width, params.problem.scale_rule);
}

}  // namespace sparsemla::gpu::cache
