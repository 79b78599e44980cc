// A thread's place in its block's work.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/config.cuh"
#include "backends/cuda/attention/params.h"
#include "backends/cuda/ptx/registers.cuh"

namespace sparsemla::gpu::attention {

struct Seat {
  int lane;
  int warp;  // Within its squad.
  int squad;
  int team;
  int first_line;  // Of this block, among those of a group.

  // Its place in a product's result: rows `row()` and 8 below, and columns `column()` and the next of every 8.
  __device__ __forceinline__ int row() const { return lane / 4; }
  __device__ __forceinline__ int column() const { return lane % 4 * 2; }
};

// The compiler cannot tell that two seats are equal, so taking one again frees the registers of all that was derived
// from the last.
template <class Config>
__device__ __forceinline__ Seat take_seat(const Params& params) {
  constexpr int kSquadWarps = Config::kTileKeys / kWarpKeys;
  uint32_t thread = 0;
  int32_t block = 0;
  ptx::read_thread_and_cta(thread, block);
  // The shuffle tells the compiler that a warp stays together.
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(thread / kWarpSize), 0);
  __builtin_assume(warp >= 0 && warp < Config::kThreads / kWarpSize);
  const int32_t worker = max(block - params.rehearsing_blocks, 0);
  return {static_cast<int>(thread % kWarpSize), warp % kSquadWarps, warp / kSquadWarps,
          block < params.rehearsing_blocks ? kRehearsingTeam : params.team_blocks.quotient(worker),
          params.team_blocks.remainder(worker) * Config::kLines};
}

// For a whole warp. The compiler then keeps the lane in a register, and works out nothing from it any earlier. Left to
// itself, it reads the special register at each use, or holds addresses for a rare branch in registers.
__device__ __forceinline__ Seat with_pinned_lane(Seat seat) {
  seat.lane = static_cast<int>(static_cast<unsigned>(__shfl_sync(kAllLanes, seat.lane, seat.lane)) % kWarpSize);
  return seat;
}

// Code that runs for the first time must come from memory, and would queue there behind the keys for microseconds. So
// one block rehearses it while earlier kernels still run. What it reads may be stale, which is safe as any value is.
__device__ __forceinline__ void wait_unless_rehearsing(const Seat& seat) {
  if (seat.team != kRehearsingTeam) ptx::pdl_wait();
}

// The two values of a per-line array that belong to a thread's columns in one block of 8 lines.
__device__ __forceinline__ float2& line_pair(float* values, const Seat& seat, int block) {
  return *reinterpret_cast<float2*>(values + 8 * block + seat.column());
}

}  // namespace sparsemla::gpu::attention
