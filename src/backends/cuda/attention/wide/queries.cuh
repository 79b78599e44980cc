// The leaders' queries. Each warp fetches its own 16 Q rows.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/wide/storage.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace sparsemla::gpu::sm90::wide {

// Calls `visit(q_row, chunk, address, live)` with this lane's 16 bytes of the chunks of four Q rows. Q rows past the
// group's last head are not live.
template <class Config, class Visit>
__device__ __forceinline__ void visit_queries(const Params& params, const WorkItem& item, const ThreadCoord& coord,
                                              const Visit& visit) {
  const AttentionProblem& problem = params.problem;
#pragma unroll 1
  for (int q_row = 16 * coord.warp + coord.lane / 8; q_row < 16 * (coord.warp + 1); q_row += 4) {
    const int32_t member = params.heads.quotient(coord.first_q_row + q_row);
    const int32_t head = params.heads.remainder(coord.first_q_row + q_row);
    const bool live = member < item.tokens;
    const int32_t row = item.first_row + (live ? member : 0);
#pragma unroll
    for (int chunk = 0; chunk < Config::Row::kChunks; ++chunk) {
      const int first = chunk * kChunkChannels;
      const uint16_t* from =
          first < kMlaHead.value_width ? problem.q_latent.row(row, head) + first : problem.q_rope.row(row, head);
      visit(q_row, chunk, from + coord.lane % 8 * 8, live);
    }
  }
}

template <class Config>
__device__ __forceinline__ void copy_queries(const Params& params, const WorkItem& item, const ThreadCoord& coord,
                                             SharedAddress to) {
  visit_queries<Config>(params, item, coord, [&](int q_row, int chunk, const uint16_t* from, bool live) {
    ptx::cp_async<16>(to + Config::tile_offset(q_row, coord.lane % 8 * 16) + chunk * Config::kChunkBytes, from, live);
  });
  ptx::cp_async_commit();
}

template <class Config>
__device__ __forceinline__ void prefetch_queries(const Params& params, const WorkItem& item, const ThreadCoord& coord) {
  visit_queries<Config>(params, item, coord, [&](int /*q_row*/, int /*chunk*/, const uint16_t* from, bool live) {
    if (live & (coord.lane % 4 == 0)) ptx::prefetch_l2(from);
  });
}

// Reading both sides of an MMA takes all of the shared memory's time, so the first two chunks stay in registers.
template <class Config>
struct HeldQueries {
  static constexpr int kSteps = 8;
  uint32_t steps[kSteps][4];

  __device__ __forceinline__ HeldQueries(SharedAddress queries, const ThreadCoord& coord) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::ldmatrix_x4(steps[step], queries + Config::tile_offset(16 * coord.warp + coord.lane % 16,
                                                                  32 * step + coord.lane / 16 * 16));
    }
  }
};

}  // namespace sparsemla::gpu::sm90::wide
