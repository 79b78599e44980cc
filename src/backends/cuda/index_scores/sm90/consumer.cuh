// The consumer warpgroups, which multiply key tiles by queries and run the epilogue.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/cuda/index_scores/sm90/epilogue.cuh"
#include "backends/cuda/index_scores/sm90/storage.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/registers.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace sparsemla::gpu::index_scores::sm90 {

template <class Columns>
using Epilogue =
    std::conditional_t<Columns::kTokenLanes == 1, WholeTokenEpilogue<Columns>, SplitTokenEpilogue<Columns>>;

__device__ __forceinline__ uint64_t opaque_descriptor(const void* tile) {
  const uint64_t descriptor = ptx::swizzled_descriptor(shared_address(tile));
  return (descriptor & 0xFFFFFFFF00000000) | opaque_uniform(static_cast<uint32_t>(descriptor));
}

// Makes the consumers issue their MMAs in round-robin order, so that some run the epilogue while one uses the tensor
// cores. It is FlashAttention-3's ping-pong schedule, for two or three warpgroups.
template <int kConsumers>
class MmaOrderBarrier {
 public:
  __device__ __forceinline__ explicit MmaOrderBarrier(int consumer)
      : own_(kFirstBarrier + consumer), next_(kFirstBarrier + (consumer + 1) % kConsumers) {}

  __device__ __forceinline__ void wait() const { ptx::bar_sync<2 * kWarpgroupThreads>(own_); }

  __device__ __forceinline__ void arrive() const { ptx::bar_arrive<2 * kWarpgroupThreads>(next_); }

 private:
  static constexpr int kFirstBarrier = 2;
  int own_;
  int next_;
};

// If an item's rows fit one MMA, the consumers take its tiles round-robin. If not, each consumer has rows of its own
// and takes every tile.
template <class Config, int kHeads>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Params& params, Storage<Config>& shared, int index)
      : params_(params),
        target_(shared.target),
        stages_(shared.stages),
        queries_(shared.queries),
        mma_order_(index),
        index_(index) {}

  __device__ __forceinline__ void score(const ScoreItem& item, Speculation& speculation) {
    score_with_narrowest_mma<max_of(kHeads, kMinColumns)>(item, speculation);
  }

 private:
  static constexpr int kMinColumns = 64;  // A narrower MMA takes as long, since it must still read the keys.
  static constexpr int kConsumers = Config::kConsumers;
  using Stages = KeyStages<Config::kStages>;
  using ConsumerBarrier = NamedBarrier<1, Config::kConsumerThreads>;

  __device__ __forceinline__ void release_stage(PipelineState at, bool arrives) {
    __syncwarp();
    if (arrives) stages_.barriers.empty[at.stage].arrive();
  }

  template <int kColumns>
  __device__ __forceinline__ void score_with_narrowest_mma(const ScoreItem& item, Speculation& speculation) {
    if constexpr (kColumns < Config::kColumns) {
      if (item.rows.size() * kHeads > kColumns) return score_with_narrowest_mma<2 * kColumns>(item, speculation);
    }
    // Three quarters of the widest, for one consumer's rows or for each one's.
    if constexpr (kColumns == 256 && (kHeads == 32 || kHeads == 64)) {
      const int columns = item.rows.size() * kHeads;
      if (columns <= 192 || (columns > 256 && columns <= kConsumers * 192))
        return score_tiles<Columns<kHeads, 192>>(item, speculation);
    }
    score_tiles<Columns<kHeads, kColumns>>(item, speculation);
  }

  // It may run before pdl_wait. Each warpgroup prefetches one of the first rows.
  __device__ __forceinline__ void prefetch_queries(Range rows) const {
    const ScoringView& scoring = params_.job.scoring;
    const int head = static_cast<int>(threadIdx.x) % kWarpgroupThreads;
    const int32_t row = rows.begin + index_;
    if (head >= scoring.heads || row >= rows.end) return;
    ptx::prefetch_l2(scoring.q.row(row, head));
    ptx::prefetch_l2(scoring.weights.row(row) + head);
  }

  // Heads and tokens that are not there become zeros.
  template <class Columns>
  __device__ __forceinline__ void load_queries(const ScoreItem& item, int mmas, const Speculation& speculation) {
    const Range rows = item.rows;
    const ScoringView& scoring = params_.job.scoring;
    const auto thread = static_cast<int>(opaque(threadIdx.x));  // Keeps what follows from it out of the mainloop.
    const int piece = thread & (kScorePieces - 1);
    const bool in_width = piece * kPieceBytes < scoring.cache.layout.width();
    prefetch_queries(rows);
    speculation.wait_for_inputs();
    ConsumerBarrier::sync();
#pragma unroll 2
    for (unsigned flat_head = thread / kScorePieces; flat_head < mmas * Columns::kCount;
         flat_head += Config::kConsumerThreads / kScorePieces) {
      const int32_t row = rows.begin + flat_head / kHeads;
      const int head = flat_head % kHeads;
      const bool wanted = row < rows.end && head < scoring.heads;
      const int first_column = flat_head - flat_head % Columns::kCount;
      const int place = Columns::place_of(flat_head % Columns::kCount);
      const int column = first_column + column_of(place, Columns::kCount);
      ptx::cp_async<kPieceBytes>(shared_address(queries_.heads + swizzled_offset(column, piece)),
                                 scoring.q.row(row, head) + piece * kPieceBytes, wanted && in_width);
      if (piece == 0) {
        ptx::cp_async<sizeof(float)>(shared_address(queries_.weights + first_column + place),
                                     scoring.weights.row(row) + head, wanted);
      }
    }
    ptx::cp_async_commit();
    if (thread < rows.size()) {
      queries_.candidates[thread] = ScoreSchedule::candidates(scoring, item.request, rows.begin + thread);
    }
    ptx::cp_async_wait<0>();
    ptx::fence_proxy_async();
    ConsumerBarrier::sync();
  }

  template <int kAccRegisters>
  __device__ __forceinline__ void issue_mma(float (&acc)[kAccRegisters], uint32_t stage, uint64_t queries) {
    const uint64_t keys = ptx::advance_descriptor(first_keys_, stage * sizeof(stages_.keys[0]));
    ptx::pin_registers(acc);
    ptx::wgmma_fence();
    ptx::wgmma_e4m3<false>(acc, keys, queries);
#pragma unroll
    for (int channel = ptx::kWgmmaE4m3K; channel < kScoreRowBytes; channel += ptx::kWgmmaE4m3K) {
      ptx::wgmma_e4m3<true>(acc, ptx::advance_descriptor(keys, channel), ptx::advance_descriptor(queries, channel));
    }
    ptx::wgmma_commit();
  }

  template <class Columns>
  __device__ __forceinline__ void score_tiles(const ScoreItem& item, Speculation& speculation) {
    const bool own_rows = 2 * Columns::kCount > Config::kColumns && item.rows.size() > Columns::kTokens;
    load_queries<Columns>(item, own_rows ? kConsumers : 1, speculation);
    if (!speculation.confirm_item()) return;
    const int first_column = own_rows ? index_ * Columns::kCount : 0;
    const uint64_t queries = opaque_descriptor(queries_.heads + first_column * kScoreRowBytes);
    const int first_token = first_column / kHeads;
    HeadSums<Columns> heads(queries_.weights + first_column, params_.job.scoring.overruns(item.request));
    const Epilogue<Columns> epilogue(
        {target_, params_.job.needs_maxima(target_, item.request), params_.job.chunk.holds_in_l2},
        {item.rows.begin + first_token, item.rows.end}, queries_.candidates + first_token);
    mainloop(item.tiles, own_rows, queries, heads, epilogue);
  }

  // A tile's scores are stored while the next tile's MMA runs.
  template <class Columns>
  __device__ __forceinline__ void mainloop(Range tiles, bool own_rows, uint64_t queries, HeadSums<Columns>& heads,
                                           const Epilogue<Columns>& epilogue) {
    float acc[2 * Columns::kLaneColumns];
    typename Epilogue<Columns>::Keys keys;
    // The last consumer lets the first one start. After the loop, the consumer that would be next takes the one arrival
    // that is left over, so that the barriers are clear for the next item.
    if (index_ == kConsumers - 1) mma_order_.arrive();
    const auto step = static_cast<int>(opaque_uniform(own_rows ? 1 : kConsumers));
    // A stage expects one arrival for every consumer warp. Where only one warpgroup reads it, its warps also arrive for
    // those of the others.
    const bool arrives = opaque(lane_index() < step ? 1 : 0) != 0;
    const int skipped = own_rows ? 0 : index_;
    PipelineState at = Stages::position(tiles_done_ + skipped);
    tiles_done_ = (tiles_done_ + tiles.size()) % (2 * Config::kStages);
#pragma unroll 1
    for (int32_t tile = tiles.begin + skipped; tile < tiles.end; tile += step) {
      stages_.barriers.consumer_wait(at);
      if (!params_.uses_tma) ptx::fence_proxy_async();
      mma_order_.wait();
      issue_mma(acc, at.stage, queries);
      mma_order_.arrive();
      epilogue.write(heads.sums(), keys);
      keys = epilogue.read_keys(stages_.meta[at.stage], tile);
      ptx::wgmma_wait<0>();
      ptx::pin_registers(acc);
      release_stage(at, arrives);
      heads.reduce(acc);
      Stages::advance(at, step);
    }
    epilogue.write(heads.sums(), keys);
    if ((own_rows ? 0 : tiles.size() % kConsumers) == index_) mma_order_.wait();
  }

  const Params& params_;
  const ScoreTarget& target_;
  Stages& stages_;
  QueryTiles<kConsumers * Config::kColumns>& queries_;
  uint64_t first_keys_ = opaque_descriptor(stages_.keys[0]);
  MmaOrderBarrier<kConsumers> mma_order_;
  int index_;
  uint32_t tiles_done_ = 0;  // Modulo two passes over the stages, which gives the stage and the phase.
};

}  // namespace sparsemla::gpu::index_scores::sm90
