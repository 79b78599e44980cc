// The kernel's configurations, parameters and shared memory, and how its warp roles hand work to each other.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "backends/cuda/index_scores/find_share.cuh"
#include "backends/cuda/index_scores/job.h"
#include "backends/cuda/index_scores/schedule.h"
#include "backends/cuda/index_scores/swizzle.h"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/wgmma.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace sparsemla::gpu::sm90::scores {

inline constexpr int kWarpgroupWarps = kWarpgroupThreads / gpu::kWarpSize;
inline constexpr int kLoaderWarps = kWarpgroupWarps - 1;
inline constexpr int kMinHeads = 16;

// A block has some warpgroups that score, and one more in which three warps load keys and one plans.
template <int kScorerGroups, int kProductColumns, int kRingStages, int kRegisters>
struct Shape {
  static constexpr int kScorers = kScorerGroups;
  static constexpr int kColumns = kProductColumns;  // Of the widest product.
  static constexpr int kStages = kRingStages;
  static constexpr int kScorerRegisters = kRegisters;
  static constexpr int kLoaderRegisters = 56;
  static constexpr int kScorerWarps = kScorers * kWarpgroupWarps;
  static constexpr int kScorerThreads = kScorers * kWarpgroupThreads;
  static constexpr int kThreads = kScorerThreads + kWarpgroupThreads;

  // A barrier tells only its last two phases apart, so warps that take stages by turns must keep to the same ones.
  static_assert(kStages % kScorers == 0 && kStages % kLoaderWarps == 0);
};

// For decode, where a tile is little work and a third scorer hides its latency.
using Narrow = Shape<3, 128, 9, 152>;
// For drafts and prefill, where wide products spread each tile's overhead over more rows.
using Wide = Shape<2, 256, 12, 224>;

struct Params {
  CUtensorMap key_map;
  bool mapped = false;         // Whether TMA loads the keys.
  int32_t table_prefetch = 0;  // How many of the page table's ids the first blocks bring into L2.
  gpu::ScoreJob job;
  gpu::ScoreSchedule schedule;
};

// The planner posts the items after the plan's first, then one without tiles. Every loader and scorer warp reads them
// all.
class ItemQueue {
 public:
  __device__ __forceinline__ void init(int reader_warps) { barriers_.init(1, reader_warps); }

  // By one warp.
  __device__ __forceinline__ void post(gpu::PipelineState& at, const gpu::ScoreItem& item) {
    if (gpu::lane_index() == 0) {
      barriers_.producer_acquire(at);
      items_[at.stage] = item;
      barriers_.full[at.stage].arrive();
    }
    __syncwarp();
    at.advance(kDepth);
  }

  // Visits `item` first, unless it has no tiles.
  template <class Visit>
  __device__ __forceinline__ void for_each(gpu::ScoreItem item, Visit visit) {
    for (gpu::PipelineState at;; at.advance(kDepth)) {
      if (!item.tiles.empty()) visit(item);
      barriers_.consumer_wait(at);
      item = items_[at.stage];
      if (item.tiles.empty()) return;
      barriers_.empty[at.stage].arrive_for_warp();
    }
  }

 private:
  static constexpr int kDepth = 8;
  alignas(16) gpu::ScoreItem items_[kDepth];
  gpu::Pipeline<kDepth> barriers_;
};

// The planner's word on whether the plan fits the batch as earlier kernels left it.
class Verdict {
 public:
  __device__ __forceinline__ void init() { given_.init(1); }

  // By one thread.
  __device__ __forceinline__ void give(bool holds) {
    holds_ = holds;
    given_.arrive();
  }

  __device__ __forceinline__ bool await() const {
    given_.wait(0);
    return holds_;
  }

 private:
  gpu::Mbarrier given_;
  bool holds_;
};

// Lets one warp work on the plan's first item as far as it can before the verdict.
class Gate {
 public:
  __device__ __forceinline__ explicit Gate(const Verdict& verdict) : verdict_(verdict) {}

  // Comes before an item's first read of global memory.
  __device__ __forceinline__ void await_inputs() const {
    if (passed_) return;
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
  }

  // Comes before an item's first lasting effect. If it is false, the item is dropped.
  __device__ __forceinline__ bool admits_item() {
    if (passed_) return true;
    passed_ = true;
    return verdict_.await();
  }

  __device__ __forceinline__ void pass_without_item() {
    await_inputs();
    admits_item();
  }

 private:
  const Verdict& verdict_;
  bool passed_ = false;
};

// What comes with a tile's keys.
struct alignas(16) TileNote {
  float scales[gpu::kScoreTile];
  uint64_t present;  // A bit for each key that is not in a hole.
};

// The loaders fill a stage for each tile, in order. The scorers that multiply a tile await its stage and free it.
template <int kStages>
struct KeyRing {
  __device__ __forceinline__ static gpu::PipelineState position(uint32_t tiles) {
    return {tiles % kStages, tiles / kStages % 2};
  }

  __device__ __forceinline__ static void advance(gpu::PipelineState& at, uint32_t tiles) {
    at.stage += tiles;
    if (at.stage >= kStages) at = {at.stage - kStages, at.phase ^ 1};
  }

  alignas(1024) uint8_t keys[kStages][gpu::kScoreTile * gpu::kScoreRowBytes];
  TileNote notes[kStages];
  gpu::Pipeline<kStages> barriers;
};

// The scorers load these for themselves at the start of each item.
template <int kColumns>
struct QueryTiles {
  alignas(1024) uint8_t heads[kColumns * gpu::kScoreRowBytes];
  alignas(16) float weights[kColumns];
  Range candidates[kColumns / kMinHeads];
};

// What a plan was made from.
struct RequestCopy {
  int32_t first_row;
  int32_t end_row;
  int32_t length;
};

template <class Shape>
struct Storage {
  QueryTiles<Shape::kScorers * Shape::kColumns> queries;
  KeyRing<Shape::kStages> ring;
  ItemQueue items;
  gpu::BlockPlan<Shape::kScorerThreads> plan;
  RequestCopy requests[Shape::kScorerThreads];
  Verdict verdict;
};

}  // namespace sparsemla::gpu::sm90::scores
