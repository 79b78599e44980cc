// The tasks of the overflow kernel, and how its CTAs take them.
//
// The workspace is a ring of three chunks. CTAs draw tickets from one counter, for tasks in this order:
//   shares of chunk 0 | shares of chunk 1, rows of chunk 0 | shares of chunk 2, rows of chunk 1 | ...
// A search task has a row for each consumer warp, and begins once all shares of its chunk are scored. A share begins
// once the chunk that had its place has been searched. So a task waits only for earlier tickets, which running CTAs
// hold, and any number of SMs will do.
#pragma once

#include <cstdint>
#include <cuda/atomic>

#include "backends/cuda/top_k/sm90/next_chunk.cuh"

namespace sparsemla::gpu::top_k::sm90 {

inline constexpr int kRingChunks = 3;
inline constexpr int kTaskWarps = 8;  // Each counts its part of a task when that is done.

// At the start of the workspace. The score kernel has cleared it.
struct TaskCounters {
  uint32_t tickets;
  uint32_t scored[kRingChunks];  // Of all chunks that have had this place.
  uint32_t searched[kRingChunks];
};
static_assert(sizeof(TaskCounters) <= kClearedWords * sizeof(uint32_t));

// The floats that one chunk of the ring has, of those of the whole workspace.
inline int32_t ring_chunk_floats(int32_t floats) {
  static_assert(kClearedWords % kLineFloats == 0);
  return (floats - kClearedWords) / kRingChunks / kLineFloats * kLineFloats;
}

struct Task {
  enum class Kind { kScore, kSearch, kNone };

  Kind kind = Kind::kNone;
  int32_t index = 0;  // Of the share, or of the first row in the batch.
  Range rows;         // Of the chunk.
  float* scores = nullptr;
  uint32_t* counter = nullptr;
  uint32_t earlier = 0;  // How many tasks the CTA has had.
};

// One CTA's place in the order of tasks. It lives in shared memory, and is used by one whole warp.
class TaskCursor {
 public:
  __device__ void start(const ScoringView& scoring, const ScoreChunk& all) {
    if (lane_index() == 0) *this = {};
    __syncwarp();
    const Range rows = next_chunk(scoring, all.space, all.target.rows);
    if (lane_index() == 0) scored_ = rows;
    __syncwarp();
  }

  // Returns once the task may begin. `all.space` is that of one chunk.
  __device__ const Task& take(const ScoringView& scoring, const ScoreChunk& all) {
    const Task task = next_task(scoring, all);
    __syncwarp();
    if (lane_index() == 0) {
      task_ = task;
      task_.earlier = taken_++;
    }
    __syncwarp();
    return task_;
  }

  // By one thread of each warp, after a __syncwarp.
  __device__ static void finish(uint32_t& counter) { Counter(counter).fetch_add(1, cuda::memory_order_release); }

 private:
  using Counter = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

  __device__ Task next_task(const ScoringView& scoring, const ScoreChunk& all) {
    auto& counters = *reinterpret_cast<TaskCounters*>(all.target.scores.data);
    uint32_t ticket = lane_index() == 0 ? atomicAdd(&counters.tickets, 1) : 0;
    ticket = __shfl_sync(kAllLanes, ticket, 0);
    while (ticket - first_ticket_ >= shares() + searches(searched_)) {
      if (scored_.empty()) return {};
      advance(next_chunk(scoring, all.space, {scored_.end, all.target.rows.end}));
    }
    const auto index = static_cast<int32_t>(ticket - first_ticket_);
    const uint32_t chunk = index < shares() ? chunk_ : chunk_ - 1;
    const uint32_t place = chunk % kRingChunks;
    float* scores = all.target.scores.data + kClearedWords + place * all.space.floats;
    if (index < shares()) {
      await(counters.searched[place], earlier_searches_[place]);
      return {Task::Kind::kScore, index, scored_, scores, &counters.scored[place]};
    }
    await(counters.scored[place], (chunk / kRingChunks + 1) * gridDim.x);
    return {Task::Kind::kSearch, searched_.begin + (index - shares()) * kTaskWarps, searched_, scores,
            &counters.searched[place]};
  }

  __device__ int32_t shares() const { return scored_.empty() ? 0 : static_cast<int32_t>(gridDim.x); }

  __device__ static int32_t searches(Range rows) { return ceil_div(rows.size(), kTaskWarps); }

  __device__ void advance(Range next_rows) {
    __syncwarp();
    if (lane_index() == 0) {
      first_ticket_ += shares() + searches(searched_);
      earlier_searches_[chunk_++ % kRingChunks] += searches(scored_);
      searched_ = scored_;
      scored_ = next_rows;
    }
    __syncwarp();
  }

  __device__ static void await(uint32_t& counter, uint32_t tasks) {
    while (Counter(counter).load(cuda::memory_order_acquire) < tasks * kTaskWarps) {
    }
    __syncwarp();
  }

  Task task_;
  uint32_t taken_;
  uint32_t chunk_;
  uint32_t first_ticket_;  // That of the chunk's first share.
  Range scored_;           // The rows of the chunk, and those of the one before.
  Range searched_;
  uint32_t earlier_searches_[kRingChunks];  // Of the earlier chunks in each place.
};

}  // namespace sparsemla::gpu::top_k::sm90
