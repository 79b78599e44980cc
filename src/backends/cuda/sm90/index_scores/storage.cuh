#pragma once

#include <cuda.h>

#include <cstdint>

#include "backends/cuda/common/barriers.cuh"
#include "backends/cuda/common/scoring/find_share.cuh"
#include "backends/cuda/common/scoring/job.h"
#include "backends/cuda/common/scoring/rows.h"
#include "backends/cuda/common/scoring/schedule.h"
#include "backends/cuda/sm90/ptx/warpgroup.cuh"

#ifndef X_STAGES
#define X_STAGES 15
#endif
#ifndef X_SCORERS
#define X_SCORERS 2
#endif
#ifndef X_GUESS
#define X_GUESS 1
#endif
#ifndef X_PREFETCH
#define X_PREFETCH 16
#endif
#ifndef X_TURNS
#define X_TURNS 1
#endif

namespace sparsemla::sm90::scores {

#ifdef X_TRACE
__device__ long long trace[16];
#define TRACE(i) \
  if (blockIdx.x == 5 && gpu::lane_index() == 0) trace[i] = clock64();
#else
#define TRACE(i)
#endif

inline constexpr int kScorers = X_SCORERS;  // Warpgroups. In one more, a warp plans and the rest load keys.
inline constexpr int kScorerThreads = kScorers * kWarpgroupThreads;
inline constexpr int kThreads = kScorerThreads + kWarpgroupThreads;
inline constexpr int kWarpgroupWarps = kWarpgroupThreads / gpu::kWarpSize;
inline constexpr int kScorerWarps = kScorers * kWarpgroupWarps;
inline constexpr int kLoaderWarps = kWarpgroupWarps - 1;
inline constexpr int kStages = X_STAGES;

struct Params {
  CUtensorMap key_map;
  bool mapped = false;  // Whether the copy engine loads the keys.
  gpu::ScoreJob job;
  gpu::ScoreSchedule schedule;
};

// The planner posts the block's items, then one without tiles. Every loader and scorer warp reads them all.
class ItemQueue {
 public:
  __device__ __forceinline__ void init() { barriers_.init(1, kLoaderWarps + kScorerWarps); }

  // By one thread.
  __device__ __forceinline__ void post(gpu::RingPosition& at, const gpu::ScoreItem& item) {
    barriers_.await_free(at);
    items_[at.stage] = item;
    barriers_.filled[at.stage].arrive();
    at.advance(kDepth);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
    for (gpu::RingPosition at;; at.advance(kDepth)) {
      barriers_.await_filled(at);
      const gpu::ScoreItem item = items_[at.stage];
      if (item.tiles.empty()) return;
      barriers_.freed[at.stage].arrive_for_warp();
      visit(item);
    }
  }

 private:
  static constexpr int kDepth = 8;
  alignas(16) gpu::ScoreItem items_[kDepth];
  gpu::RingBarriers<kDepth> barriers_;
};

// The loaders fill a stage for each tile, in order. Every scorer warp awaits and frees every one.
struct KeyRing {
  struct alignas(16) Note {
    float scales[gpu::kScoreTile];
    uint16_t present[kWarpgroupWarps];  // A bit for each key that is not in a hole.
  };

  alignas(1024) uint8_t keys[kStages][gpu::kScoreTile * gpu::kScoreRowBytes];
  Note notes[kStages];
  gpu::RingBarriers<kStages> barriers;
};

// The scorers load these for themselves at the start of each item.
template <int kColumns>
struct QueryTiles {
  alignas(1024) uint8_t heads[kScorers * kColumns * gpu::kScoreRowBytes];
  alignas(16) float weights[kScorers * kColumns];
  Range candidates[kScorers * kColumns / 16];
};

// A copy of a batch of up to kThreads requests.
struct BatchCopy {
  int32_t row_offsets[kThreads + 1];
  int32_t cache_lengths[kThreads];
};

template <int kColumns>
struct Storage {
  QueryTiles<kColumns> queries;
  KeyRing ring;
  ItemQueue items;
  gpu::ShareScratch<kThreads> share;
  BatchCopy batch;
};

}  // namespace sparsemla::sm90::scores
