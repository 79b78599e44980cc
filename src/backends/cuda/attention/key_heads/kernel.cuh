// Attention over several key heads on mma.sync. docs/kernels/key_heads.md has the design.
#pragma once

#include <cstdint>
#include <utility>

#include "backends/cuda/attention/key_heads/consumer.cuh"
#include "backends/cuda/attention/key_heads/loads.cuh"
#include "backends/cuda/attention/key_heads/result.cuh"

namespace sparsemla::gpu::attention::key_heads {

template <class Config>
struct SharedMemory {
  WorkItem item;  // In registers it would crowd out the accumulators.
  Storage<Config> storage;
};

// Among the threads that share a tile's keys.
template <class Config>
__device__ __forceinline__ void sync_tile() {
  if constexpr (Config::kKeyWarps == 1) {
    __syncthreads();
  } else {
    __syncwarp();
  }
}

// Keys and values have one buffer each. Either is refilled as soon as its MMAs are done, while the other is in use.
template <class Config>
__device__ __forceinline__ void attend_to_tiles(const Params& params, const WorkItem& item, Range steps,
                                                Operands<Config>& operands, Consumer<Config>& consumer) {
  const CacheView& cache = params.problem.keys.cache;
  const KeyHeadsView& heads = params.problem.grouped_keys.heads;
  const HeadRows keys{cache.data + item.key_head * heads.key_stride, cache.page_stride, cache.row_stride};
  const HeadRows values{heads.values.row(0, 0, item.key_head), heads.values.strides[0], heads.values.strides[1]};
  const auto copy = [&](const HeadRows& from, auto& to, int32_t step) {
    if (step < steps.end)
      copy_tile<Config>(params, from, operands.lookups, (step - steps.begin) * Config::kTileKeys, to);
    ptx::cp_async_commit();
  };
  const bool has_q_rows = item.q_row(params, Config::first_q_row()).exists;

  copy(keys, operands.keys, steps.begin);
  copy(values, operands.values, steps.begin);
#pragma unroll 1
  for (int32_t step = steps.begin; step < steps.end; ++step) {
    ptx::cp_async_wait<1>();
    sync_tile<Config>();
    if (has_q_rows) consumer.multiply_keys(operands);
    sync_tile<Config>();
    copy(keys, operands.keys, step + 1);
    if (has_q_rows) {
      consumer.softmax(params, item, operands, operands.lookups.indices + (step - steps.begin) * Config::kTileKeys,
                       item.key_tiles.at(step) * Config::kTileKeys);
    }
    ptx::cp_async_wait<1>();
    sync_tile<Config>();
    if (has_q_rows) consumer.multiply_values(operands);
    sync_tile<Config>();
    copy(values, operands.values, step + 1);
  }
}

// Merges the warps that divided the keys, and stores the output or a partial.
template <class Config>
__device__ __forceinline__ void store_results(const Params& params, const WorkItem& item,
                                              const WarpResults<Config>& results) {
  constexpr int kRowTasks = Config::kValueWidth / kResultChannels;
  const GroupedAttentionProblem& problem = params.problem;
  const Partials& partials = params.partials;
  const bool is_whole = item.split.count == 1 && !params.always_combines;
#pragma unroll 1
  for (int task = static_cast<int>(threadIdx.x); task < Config::kQRows * kRowTasks; task += kThreads) {
    const QRow own = item.q_row(params, task / kRowTasks);
    if (!own.exists) continue;
    const int channel = task % kRowTasks * kResultChannels;
    Result result;
#pragma unroll 1
    for (int number = task / kRowTasks; number < kManyQRows; number += Config::kQRows)
      result.add(Result::load(results.states[number], results.means[number], channel));
    if (problem.keys_of(item.key_head).overruns(item.tile.token(own.row))) result.add({.state = {kNoRowMax, kNaN}});

    const int64_t q_row = int64_t{own.row - params.tiles.rows.begin} * problem.heads + own.head;
    if (partials.counts != nullptr && blockIdx.y == 0 && channel == 0)
      partials.counts[q_row] = is_whole ? 0 : item.split.count;
    if (is_whole) {
      result.store(problem, own.row, own.head, channel);
      continue;
    }
    const int64_t partial = q_row * partials.splits + blockIdx.y;
    if (channel == 0) partials.states[partial] = result.state;
    StoredChunk<DType::kFloat32, kResultChannels>::pack(result.mean)
        .template store<true>(partials.means + partial * Config::kValueWidth, channel);
  }
}

// Returns false, and stores nothing, if several tokens got NaN: a value that is not finite reaches even the tokens
// that give it the prob 0.
template <class Config>
__device__ __forceinline__ bool attend(const Params& params, const WorkItem& item, Storage<Config>& storage) {
  constexpr int kLookupSteps = kLookupKeys / Config::kTileKeys;
  load_queries(params, item, storage.operands);
  Consumer<Config> consumer;
#pragma unroll 1
  for (int32_t first = item.split.steps.begin; first < item.split.steps.end; first += kLookupSteps) {
    const Range steps{first, min(first + kLookupSteps, item.split.steps.end)};
    look_up_keys<Config::kTileKeys>(params.problem, item, steps, storage.operands.lookups);
    __syncthreads();
    attend_to_tiles(params, item, steps, storage.operands, consumer);
    __syncthreads();
  }
  if (__syncthreads_or(item.tile.rows.size() > 1 && consumer.has_nan()) != 0) return false;
  consumer.publish(params.problem.grouped_keys.heads.value_scale.of(item.key_head), storage.results);
  __syncthreads();
  store_results(params, item, storage.results);
  return true;
}

template <class Config>
__global__ void __launch_bounds__(kThreads, Config::kMinCtasPerSm)
    key_heads_attention_kernel(const __grid_constant__ Params params) {
  auto& [item, storage] = shared_storage<SharedMemory<Config>>();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (warp_index() == 0) {
    const WorkItem found = find_item(params, Config::kTileKeys);
    if (lane_index() == 0) item = found;
  }
  __syncthreads();
  const int32_t end = item.tile.rows.end;
  if (item.tile.rows.empty() || static_cast<int32_t>(blockIdx.y) >= item.split.count) return;

  // If the tile as a whole fails, its tokens go one at a time, over the same key tiles and so with the same bits.
  for (;;) {
    const bool stored = attend(params, item, storage);
    const int32_t next = stored ? item.tile.rows.end : item.tile.rows.begin;
    if (next == end) return;
    __syncthreads();
    if (threadIdx.x == 0) item.tile.rows = {next, next + 1};
    __syncthreads();
  }
}

template <class Config>
Status launch_config(const Params& params, const Launch& launch) {
  const dim3 blocks(params.tiles.count(params.problem.batch) * params.tile_ctas.value(),
                    max_of(params.partials.splits, 1));
  return launch_kernel<key_heads_attention_kernel<Config>>(launch, {blocks, kThreads, sizeof(SharedMemory<Config>)},
                                                           params);
}

template <DType kCacheType, size_t kShape = 0>
Status launch_shape(const Params& params, int q_rows, const Launch& launch) {
  constexpr HeadShape kHead = kKeyHeadShapes[kShape];
  if constexpr (kShape + 1 < std::size(kKeyHeadShapes)) {
    if (params.problem.head_shape() != kHead) return launch_shape<kCacheType, kShape + 1>(params, q_rows, launch);
  }
  return q_rows == kManyQRows
             ? launch_config<Config<kCacheType, kHead.key_width, kHead.value_width, kManyQRows>>(params, launch)
             : launch_config<Config<kCacheType, kHead.key_width, kHead.value_width, kWarpQRows>>(params, launch);
}

template <DType kCacheType>
Status launch_attention(const Params& params, int q_rows, const Launch& launch) {
  return launch_shape<kCacheType>(params, q_rows, launch);
}

}  // namespace sparsemla::gpu::attention::key_heads
