// select for packed rows that do not fit the workspace at once. It is the score kernel with a loop over tasks
// (chunk_tasks.cuh), in which the consumer warps also search. If the rows do fit, the two kernels before this one have
// done all, and it ends at once.
#include <cstdint>

#include "backends/cuda/index_scores/hide_branches.cuh"
#include "backends/cuda/index_scores/sm90/consumer.cuh"
#include "backends/cuda/index_scores/sm90/params.cuh"
#include "backends/cuda/index_scores/sm90/producer.cuh"
#include "backends/cuda/index_scores/sm90/scheduler.cuh"
#include "backends/cuda/top_k/scored_row.cuh"
#include "backends/cuda/top_k/sm90/chunk_tasks.cuh"
#include "backends/cuda/top_k/sm90/warp_search.cuh"

namespace sparsemla::gpu::top_k::sm90 {
namespace {

namespace scores = index_scores::sm90;
using index_scores::ScoreItem;

// The search needs the registers that only two consumers have, and the shared memory of that many stages.
using Config = scores::Config<2, 128, 18, 224>;
static_assert(Config::kConsumerWarps == kTaskWarps);

struct Storage {
  scores::Storage<Config> scores;         // The searches overlay its queries and keys.
  Task tasks[scores::ItemQueue::kDepth];  // Each follows its items through the queue, with the end mark.
  TaskCursor cursor;
  Mbarrier wants_task;  // A phase ends when a share's last loads have started, or when a search is done.
  ScoreTarget chunk;    // Of the scheduler's task.
};
static_assert(kTaskWarps * sizeof(WarpSearchStorage) <=
              sizeof(Storage::scores.queries) + sizeof(Storage::scores.stages.keys));

// So that the producer warps and the consumer warps each add up to the same count.
__device__ __forceinline__ void arrive_lanes(Mbarrier& barrier, uint32_t lanes) {
  __syncwarp();
  if (ptx::read_thread() % kWarpSize < lanes) barrier.arrive();
}

// By one warp. The rows that need no scores are done already.
__device__ __forceinline__ void search_row(const SelectParams& params, const ScoreSpace& space, const Task& task) {
  const ScoringView& scoring = params.problem.scoring;
  const int lane = static_cast<int>(ptx::read_thread() % kWarpSize);
  const auto warp = static_cast<int>(scores::opaque_uniform(ptx::read_thread() / kWarpSize));
  if (task.index + warp >= task.rows.end) return;
  ScoredRow row(params, task.index + warp);
  if (__all_sync(kAllLanes, !row.needs_scores(space))) return;
  const int32_t before = packed_floats(scoring, space, {task.rows.begin, row.index}, lane);
  const ScoreTarget target =
      space.packed_target(task.scores, scoring, row.token.request, {row.index, row.index + 1}, before);
  row.find_scores(space, target);
  float* maxima = row.maxima != nullptr ? target.maxima.data : nullptr;
  if (scoring.tree.given())
    index_scores::hide_branches<kWarpSize>(scoring, row.token, target.scores.data, maxima, lane);
  __syncwarp();

  const SelectionWriter<kWarpSize> writer(params, row.output(), lane);
  WarpSearch search((&shared_storage<WarpSearchStorage>())[warp], lane);
  const int32_t chosen = search.select(
      row.scores, maxima, params.problem.k, {writer.first_output(), writer.outputs_per_column()},
      [&](int32_t column) { return row.scores.columns.contains(column) && scoring.is_candidate(row.token, column); });
  if (!params.columns_only) writer.expand_in_place(chosen);
  writer.finish(chosen);
}

template <int kHeads>
__device__ __forceinline__ void consume(const scores::Params& params, const SelectParams& select, Storage& shared,
                                        int warp) {
  scores::Speculation none(shared.scores.plan_check, true);
  scores::Consumer<Config, kHeads> consumer(params, shared.scores, warp / scores::kWarpgroupWarps);
  for (PipelineState at;; shared.scores.items.pop(at)) {
    shared.scores.items.for_each(
        at, {}, [&](const ScoreItem& item) { consumer.score(item, none); },
        [&](const ScoreTarget& target) { consumer.retarget(target); });
    const Task& task = shared.tasks[at.stage];
    if (task.kind == Task::Kind::kNone) return;
    if (task.kind == Task::Kind::kSearch) {
      NamedBarrier<1, Config::kConsumerThreads>::sync();
      search_row(select, params.job.chunk.space, task);
      ptx::fence_proxy_async();  // TMA writes this memory next.
      arrive_lanes(shared.wants_task, scores::kProducerWarps);
    }
    __syncwarp();
    if (ptx::elect_one()) TaskCursor::finish(*task.counter);
  }
}

__device__ __forceinline__ void produce(const scores::Params& params, Storage& shared, int warp) {
  scores::Speculation none(shared.scores.plan_check, true);
  scores::Producer<Config::kStages> producer(params, shared.scores.stages, warp);
  for (PipelineState at;; shared.scores.items.pop(at)) {
    shared.scores.items.for_each(
        at, {}, [&](const ScoreItem& item) { producer.load(item, none); }, [](const ScoreTarget&) {});
    const Task::Kind kind = shared.tasks[at.stage].kind;
    if (kind == Task::Kind::kNone) return;
    if (kind == Task::Kind::kScore) arrive_lanes(shared.wants_task, kTaskWarps);
  }
}

// It takes a task as late as it can without making the consumers wait, which balances the CTAs best.
__device__ __forceinline__ void schedule(const scores::Params& params, Storage& shared) {
  const index_scores::ScoreJob& job = params.job;
  shared.cursor.start(job.scoring, job.chunk);
  for (PipelineState at;;) {
    const Task& task = shared.cursor.take(job.scoring, job.chunk);
    if (task.kind == Task::Kind::kScore) {
      if (lane_index() == 0) {
        shared.chunk = {task.rows, {task.scores, 0}};
        shared.scores.schedule = params.schedule.for_rows(task.rows);
      }
      __syncwarp();
      const auto share = index_scores::find_share_by_warp(job.scoring, shared.scores.schedule, task.index, gridDim.x);
      scores::push_items(job, shared.chunk, share, shared.scores, at);
    }
    shared.scores.items.push_end(at, [&] {
      if (lane_index() == 0) shared.tasks[at.stage] = task;
    });
    if (task.kind == Task::Kind::kNone) return;
    shared.wants_task.wait(task.earlier % 2);
  }
}

// A quick test that rows fit, with few instructions and parameters to fetch, since most launches end with it.
struct ShortRequests {
  BatchView batch;
  int32_t most_tokens;  // Rows that see no more fit, whichever requests they belong to.

  // For all threads. Rows overlap only where offsets descend.
  __device__ __forceinline__ bool are_all() const {
    bool is_short = true;
#pragma unroll 1
    for (int32_t index = threadIdx.x; index < batch.requests; index += Config::kThreads) {
      const int32_t first_row = batch.row_offsets[index];
      const int32_t end_row = batch.row_offsets[index + 1];
      is_short &= (first_row <= end_row) &
                  (batch.request_from(index, first_row, end_row, batch.cache_lengths[index]).length() <= most_tokens);
    }
    return __syncthreads_and(is_short) != 0;
  }
};

template <int kHeads>
__global__ void __launch_bounds__(Config::kThreads, 1)
    overflow_kernel(const __grid_constant__ ShortRequests usual, const __grid_constant__ scores::Params params,
                    const __grid_constant__ SelectParams select) {
  ptx::pdl_launch_dependents();
  if (usual.are_all()) [[likely]]
    return leave_early();
  const ScoreChunk& all = select.chunk;
  const int32_t floats = packed_floats_by_cta<Config::kThreads>(params.job.scoring, all.space, all.target.rows, {}).x;
  if (__all_sync(kAllLanes, floats <= all.space.floats)) return leave_early();

  auto& shared = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    shared.scores.stages.barriers.init(1, Config::kConsumerWarps);
    shared.scores.items.init(Config::kConsumerWarps + scores::kProducerWarps);
    shared.wants_task.init(scores::kProducerWarps * kTaskWarps);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  ptx::pdl_wait();
  const auto warp = static_cast<int>(scores::opaque_uniform(warp_index()));
  if (warp < Config::kConsumerWarps) {
    ptx::setmaxnreg_inc<Config::kConsumerRegisters>();
    return consume<kHeads>(params, select, shared, warp);
  }
  ptx::setmaxnreg_dec<Config::kProducerRegisters>();
  const int producer_warp = warp - Config::kConsumerWarps;
  producer_warp < scores::kProducerWarps ? produce(params, shared, producer_warp) : schedule(params, shared);
}

}  // namespace

Status select_overflow(const SelectParams& params, const Launch& launch) {
  index_scores::ScoreJob job{.scoring = params.problem.scoring, .chunk = params.chunk};
  job.chunk.space.floats = ring_chunk_floats(params.chunk.space.floats);
  // A row takes at most 17/16 of its columns, and two lines for rounding.
  const int32_t row_floats = params.chunk.space.floats / params.chunk.target.rows.size() - 2 * kLineFloats;
  const ShortRequests usual{job.scoring.batch, row_floats / (kGroupColumns + 1) * kGroupColumns};
  const Grid grid{dim3(device_info(launch.device).sm_count), Config::kThreads, sizeof(Storage)};
  return scores::with_padded_heads(job.scoring.heads, [&](auto heads) {
    constexpr int kHeads = decltype(heads)::value;
    index_scores::ScoreCosts costs = scores::costs_for(job.scoring, kHeads);
    costs.head_start = 0;
    return launch_kernel<overflow_kernel<kHeads>>(launch, grid, usual, scores::params_for<Config, kHeads>(job, costs),
                                                  params);
  });
}

}  // namespace sparsemla::gpu::top_k::sm90
