// The leaders' queries. Each warp fetches its own 16 lines.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/wide/storage.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace sparsemla::gpu::sm90::wide {

// Calls `visit(line, chunk, address, live)` with this lane's 16 bytes of the chunks of four lines. Lines past the
// group's last head are not live.
template <class Config, class Visit>
__device__ __forceinline__ void visit_queries(const Params& params, const WorkItem& item, const Seat& seat,
                                              const Visit& visit) {
  const AttentionProblem& problem = params.problem;
#pragma unroll 1
  for (int line = 16 * seat.warp + seat.lane / 8; line < 16 * (seat.warp + 1); line += 4) {
    const int32_t member = params.heads.quotient(seat.first_line + line);
    const int32_t head = params.heads.remainder(seat.first_line + line);
    const bool live = member < item.tokens;
    const int32_t row = item.first_row + (live ? member : 0);
#pragma unroll
    for (int chunk = 0; chunk < Config::Row::kChunks; ++chunk) {
      const int first = chunk * kChunkChannels;
      const uint16_t* from =
          first < kMlaHead.value_width ? problem.q_latent.row(row, head) + first : problem.q_rope.row(row, head);
      visit(line, chunk, from + seat.lane % 8 * 8, live);
    }
  }
}

template <class Config>
__device__ __forceinline__ void copy_queries(const Params& params, const WorkItem& item, const Seat& seat,
                                             SharedAddress to) {
  visit_queries<Config>(params, item, seat, [&](int line, int chunk, const uint16_t* from, bool live) {
    ptx::cp_async<16>(to + Config::tile_offset(line, seat.lane % 8 * 16) + chunk * Config::kChunkBytes, from, live);
  });
  ptx::cp_async_commit();
}

template <class Config>
__device__ __forceinline__ void prefetch_queries(const Params& params, const WorkItem& item, const Seat& seat) {
  visit_queries<Config>(params, item, seat, [&](int /*line*/, int /*chunk*/, const uint16_t* from, bool live) {
    if (live & (seat.lane % 4 == 0)) ptx::prefetch_l2(from);
  });
}

// Reading both sides of a product takes all of the shared memory's time, so the first two chunks stay in registers.
template <class Config>
struct HeldQueries {
  static constexpr int kSteps = 8;
  uint32_t steps[kSteps][4];

  __device__ __forceinline__ HeldQueries(SharedAddress queries, const Seat& seat) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::ldmatrix_x4(steps[step],
                       queries + Config::tile_offset(16 * seat.warp + seat.lane % 16, 32 * step + seat.lane / 16 * 16));
    }
  }
};

}  // namespace sparsemla::gpu::sm90::wide
