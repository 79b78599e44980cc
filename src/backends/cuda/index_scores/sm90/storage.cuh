// The kernel's configurations, parameters and shared memory, and how its warp roles hand work to each other.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "backends/cuda/index_scores/find_share.cuh"
#include "backends/cuda/index_scores/job.h"
#include "backends/cuda/index_scores/schedule.h"
#include "backends/cuda/index_scores/swizzle.h"
#include "backends/cuda/index_scores/target.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/primitives/request_lookup.h"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/wgmma.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace sparsemla::gpu::index_scores::sm90 {

inline constexpr int kWarpgroupWarps = kWarpgroupThreads / kWarpSize;
inline constexpr int kProducerWarps = kWarpgroupWarps - 1;
inline constexpr int kMinHeads = 16;

// A CTA has consumer warpgroups, and one more warpgroup with three producer warps and a scheduler warp. The registers
// that setmaxnreg gives all warpgroups must add up to at most 65536 / 128 = 512 a thread.
template <int kConsumerWarpgroups, int kMmaColumns, int kPipelineStages, int kRegisters>
struct Config {
  static constexpr int kConsumers = kConsumerWarpgroups;
  static constexpr int kColumns = kMmaColumns;  // Of the widest MMA.
  static constexpr int kStages = kPipelineStages;
  static constexpr int kConsumerRegisters = kRegisters;
  static constexpr int kProducerRegisters = 56;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
  static constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;

  // An mbarrier tells only its last two phases apart, so warps that take stages round-robin must get the same stages on
  // every pass.
  static_assert(kStages % kConsumers == 0 && kStages % kProducerWarps == 0);
};

// For decode, where a tile is little work and a third consumer hides its latency. 3 * 152 + 56 = 512 registers.
using NarrowConfig = Config<3, 128, 9, 152>;
// For drafts and prefill, where wide MMAs spread each tile's overhead over more rows. 2 * 224 + 56 = 504 registers.
using WideConfig = Config<2, 256, 12, 224>;

struct Params {
  CUtensorMap key_map;
  bool uses_tma = false;       // Whether TMA loads the keys.
  int32_t box_shift = 0;       // A tile is 2 to this power of its boxes.
  int32_t table_prefetch = 0;  // How many of the page table's ids the first CTAs prefetch into L2.
  ScoreJob job;
  ScoreSchedule schedule;
};

// The scheduler warp pushes the items that follow the plan's first, then one without tiles to mark the end. Every
// producer and consumer warp reads them all.
class ItemQueue {
 public:
  __device__ __forceinline__ void init(int reader_warps) { barriers_.init(1, reader_warps); }

  // By one warp.
  __device__ __forceinline__ void push(PipelineState& at, const ScoreItem& item) {
    if (lane_index() == 0) {
      barriers_.producer_acquire(at);
      items_[at.stage] = item;
      barriers_.full[at.stage].arrive();
    }
    __syncwarp();
    at.advance(kDepth);
  }

  // Visits `item` first, unless it has no tiles.
  template <class Visit>
  __device__ __forceinline__ void for_each(ScoreItem item, Visit visit) {
    for (PipelineState at;; at.advance(kDepth)) {
      if (!item.tiles.empty()) visit(item);
      barriers_.consumer_wait(at);
      item = items_[at.stage];
      if (item.tiles.empty()) return;
      barriers_.empty[at.stage].arrive_for_warp();
    }
  }

 private:
  static constexpr int kDepth = 8;
  alignas(16) ScoreItem items_[kDepth];
  Pipeline<kDepth> barriers_;
};

// Tells the other warps whether the plan, which was made before pdl_wait, still fits the batch (see scheduler.cuh).
class PlanCheck {
 public:
  __device__ __forceinline__ void init() { published_.init(1); }

  // By one thread.
  __device__ __forceinline__ void publish(bool valid) {
    valid_ = valid;
    published_.arrive();
  }

  __device__ __forceinline__ bool wait() const {
    published_.wait(0);
    return valid_;
  }

 private:
  Mbarrier published_;
  bool valid_;
};

// One warp's speculative start on the plan's first item. It may load, but must leave no trace until the PlanCheck is
// known. From the second item on, these calls do nothing.
class Speculation {
 public:
  __device__ __forceinline__ explicit Speculation(const PlanCheck& plan_check) : check_(plan_check) {}

  // Call it before an item's first read of global memory.
  __device__ __forceinline__ void wait_for_inputs() const {
    if (ended_) return;
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
  }

  // Call it before an item's first store or pipeline operation. If it returns false, drop the item.
  __device__ __forceinline__ bool confirm_item() {
    if (ended_) return true;
    ended_ = true;
    return check_.wait();
  }

  __device__ __forceinline__ void end_without_item() {
    wait_for_inputs();
    confirm_item();
  }

 private:
  const PlanCheck& check_;
  bool ended_ = false;
};

// What a stage holds besides a tile's keys.
struct alignas(16) TileMeta {
  float scales[kScoreTile];
  uint64_t present;  // A bit for each key whose page exists.
};

// The producers fill one stage for each tile, in order. The consumers that multiply a tile wait for its stage and
// release it.
template <int kStages>
struct KeyStages {
  __device__ __forceinline__ static PipelineState position(uint32_t tiles) {
    return {tiles % kStages, tiles / kStages % 2};
  }

  __device__ __forceinline__ static void advance(PipelineState& at, uint32_t tiles) {
    at.stage += tiles;
    if (at.stage >= kStages) at = {at.stage - kStages, at.phase ^ 1};
  }

  alignas(1024) uint8_t keys[kStages][kScoreTile * kScoreRowBytes];
  TileMeta meta[kStages];
  Pipeline<kStages> barriers;
};

// The B operands and weights of an item. The consumers load them when the item starts.
template <int kColumns>
struct QueryTiles {
  alignas(1024) uint8_t heads[kColumns * kScoreRowBytes];
  alignas(16) float weights[kColumns];
  Range candidates[kColumns / kMinHeads];
};

template <class Config>
struct Storage {
  QueryTiles<Config::kConsumers * Config::kColumns> queries;
  KeyStages<Config::kStages> stages;
  ItemQueue items;
  CtaPlan<Config::kConsumerThreads> plan;
  RequestWords requests[Config::kConsumerThreads];  // What the plan was made from.
  PlanCheck plan_check;
  ScoreTarget target;  // These two may be read once the plan is.
  ScoreSchedule schedule;
};

}  // namespace sparsemla::gpu::index_scores::sm90
