#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/find_share.cuh"
#include "backends/cuda/index_scores/job.h"
#include "backends/cuda/index_scores/schedule.h"
#include "backends/cuda/index_scores/sm80/fragments.cuh"

namespace sparsemla::gpu::sm80::scores {

inline constexpr int kWarps = 12;
inline constexpr int kThreads = kWarps * gpu::kWarpSize;
inline constexpr int kWarpKeys = gpu::kWarpSize;  // What a warp scores at a time.
inline constexpr int kOctetHeads = 8;             // The columns of one mma.sync.
inline constexpr int kMaxOctets = 24;

struct Params {
  gpu::ScoreJob job;
  gpu::ScoreSchedule schedule;
  Divisor row_octets;
};

// The whole block fills these at the start of each item.
struct Queries {
  uint4 fragments[kMaxOctets][kSteps / 2][gpu::kWarpSize];  // Two steps in each.
  alignas(8) float weights[kMaxOctets * kOctetHeads];
  Range candidates[kMaxOctets];
};

// A warp's own. It holds the next keys while the present ones are in registers.
struct KeyBuffer {
  alignas(128) uint8_t rows[kWarpKeys * gpu::kScoreRowBytes];
  float scales[kWarpKeys];
};

struct Storage {
  Queries queries;
  KeyBuffer keys[kWarps];
  gpu::BlockPlan<kThreads> plan;
};
static_assert(sizeof(Storage) <= 99 * 1024, "the most that a block gets on the smallest GPUs");

}  // namespace sparsemla::gpu::sm80::scores
