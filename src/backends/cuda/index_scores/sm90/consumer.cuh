// The warpgroups that multiply key tiles by queries.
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

namespace sparsemla::gpu::sm90::scores {

template <class Columns>
using ScoreWriter = std::conditional_t<Columns::kTokenLanes == 1, PairWriter<Columns>, SingleWriter<Columns>>;

__device__ __forceinline__ uint64_t opaque_descriptor(const void* tile) {
  const uint64_t descriptor = ptx::swizzled_descriptor(gpu::shared_address(tile));
  return (descriptor & 0xFFFFFFFF00000000) | opaque_uniform(static_cast<uint32_t>(descriptor));
}

// The one turn on the tensor cores goes round the scorers, so that some sum heads while one multiplies.
template <int kScorers>
class Turns {
 public:
  __device__ __forceinline__ explicit Turns(int scorer)
      : own_(kFirstBarrier + scorer), next_(kFirstBarrier + (scorer + 1) % kScorers) {}

  __device__ __forceinline__ void await() const { ptx::bar_sync<2 * kWarpgroupThreads>(own_); }

  __device__ __forceinline__ void pass() const { ptx::bar_arrive<2 * kWarpgroupThreads>(next_); }

 private:
  static constexpr int kFirstBarrier = 2;
  int own_;
  int next_;
};

// If an item's rows fit one product, the scorers take its tiles by turns. If not, each has rows of its own and takes
// every tile.
template <class Shape, int kHeads>
class Scorer {
 public:
  __device__ __forceinline__ Scorer(const Params& params, Storage<Shape>& shared, int index)
      : params_(params), ring_(shared.ring), queries_(shared.queries), turns_(index), index_(index) {}

  __device__ __forceinline__ void score(const gpu::ScoreItem& item, Gate& gate) {
    score_in_narrowest_product<max_of(kHeads, kMinColumns)>(item, gate);
  }

 private:
  static constexpr int kMinColumns = 64;  // Narrower products take as long, since the keys must be read.
  static constexpr int kScorers = Shape::kScorers;
  using Ring = KeyRing<Shape::kStages>;
  using AllScorers = gpu::NamedBarrier<1, Shape::kScorerThreads>;

  __device__ __forceinline__ void free_stage(gpu::PipelineState at, bool arrives) {
    __syncwarp();
    if (arrives) ring_.barriers.empty[at.stage].arrive();
  }

  template <int kColumns>
  __device__ __forceinline__ void score_in_narrowest_product(const gpu::ScoreItem& item, Gate& gate) {
    if constexpr (kColumns < Shape::kColumns) {
      if (item.rows.size() * kHeads > kColumns) return score_in_narrowest_product<2 * kColumns>(item, gate);
    }
    score_tiles<Columns<kHeads, kColumns>>(item, gate);
  }

  // While the kernel before still runs. Each warpgroup takes one of the first rows.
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
  __device__ __forceinline__ void load_queries(const gpu::ScoreItem& item, int products, const Gate& gate) {
    const Range rows = item.rows;
    const ScoringView& scoring = params_.job.scoring;
    const int thread = static_cast<int>(threadIdx.x);
    const int piece = thread % gpu::kScorePieces;
    const bool in_width = piece * gpu::kPieceBytes < scoring.cache.layout.width();
    prefetch_queries(rows);
    gate.await_inputs();
    AllScorers::sync();
#pragma unroll 2
    for (unsigned place = thread / gpu::kScorePieces; place < products * Columns::kCount;
         place += Shape::kScorerThreads / gpu::kScorePieces) {
      const int32_t row = rows.begin + place / kHeads;
      const int head = place % kHeads;
      const bool wanted = row < rows.end && head < scoring.heads;
      const int column = place - place % Columns::kCount + column_of(place % Columns::kCount, Columns::kCount);
      ptx::cp_async<gpu::kPieceBytes>(gpu::shared_address(queries_.heads + gpu::swizzled_offset(column, piece)),
                                      scoring.q.row(row, head) + piece * gpu::kPieceBytes, wanted && in_width);
      if (piece == 0) {
        ptx::cp_async<sizeof(float)>(gpu::shared_address(queries_.weights + place), scoring.weights.row(row) + head,
                                     wanted);
      }
    }
    ptx::cp_async_commit();
    if (thread < rows.size()) {
      queries_.candidates[thread] = gpu::ScoreSchedule::candidates(scoring, item.request, rows.begin + thread);
    }
    ptx::cp_async_wait<0>();
    ptx::fence_proxy_async();
    AllScorers::sync();
  }

  template <int kSums>
  __device__ __forceinline__ void start_product(float (&dots)[kSums], uint32_t stage, uint64_t queries) {
    const uint64_t keys = ptx::advance_descriptor(first_keys_, stage * sizeof(ring_.keys[0]));
    ptx::pin_registers(dots);
    ptx::wgmma_fence();
    ptx::wgmma_e4m3<false>(dots, keys, queries);
#pragma unroll
    for (int channel = ptx::kWgmmaE4m3K; channel < gpu::kScoreRowBytes; channel += ptx::kWgmmaE4m3K) {
      ptx::wgmma_e4m3<true>(dots, ptx::advance_descriptor(keys, channel), ptx::advance_descriptor(queries, channel));
    }
    ptx::wgmma_commit();
  }

  template <class Columns>
  __device__ __forceinline__ void score_tiles(const gpu::ScoreItem& item, Gate& gate) {
    const bool own_rows = Columns::kCount == Shape::kColumns && item.rows.size() > Columns::kTokens;
    load_queries<Columns>(item, own_rows ? kScorers : 1, gate);
    if (!gate.admits_item()) return;
    const int first_column = own_rows ? index_ * Columns::kCount : 0;
    const uint64_t queries = opaque_descriptor(queries_.heads + first_column * gpu::kScoreRowBytes);
    const int first_token = first_column / kHeads;
    HeadSums<Columns> heads(queries_.weights + first_column, params_.job.scoring.overruns(item.request));
    const ScoreWriter<Columns> writer(params_.job, {item.rows.begin + first_token, item.rows.end},
                                      queries_.candidates + first_token);
    stream_tiles(item.tiles, own_rows, queries, heads, writer);
  }

  // A tile's scores are written while the next one is being multiplied.
  template <class Columns>
  __device__ __forceinline__ void stream_tiles(Range tiles, bool own_rows, uint64_t queries, HeadSums<Columns>& heads,
                                               const ScoreWriter<Columns>& writer) {
    float dots[2 * Columns::kSlots];
    typename ScoreWriter<Columns>::Keys keys;
    // The last scorer hands the first its turn, and whoever would be next at the end takes it out of play.
    if (index_ == kScorers - 1) turns_.pass();
    const auto step = static_cast<int>(opaque_uniform(own_rows ? 1 : kScorers));
    // A stage expects an arrival for every scorer warp, so a warp that has it alone also arrives for the others.
    const bool arrives = opaque(gpu::lane_index() < step ? 1 : 0) != 0;
    const int skipped = own_rows ? 0 : index_;
    gpu::PipelineState at = Ring::position(tiles_done_ + skipped);
    tiles_done_ = (tiles_done_ + tiles.size()) % (2 * Shape::kStages);
#pragma unroll 1
    for (int32_t tile = tiles.begin + skipped; tile < tiles.end; tile += step) {
      ring_.barriers.consumer_wait(at);
      if (!params_.mapped) ptx::fence_proxy_async();
      turns_.await();
      start_product(dots, at.stage, queries);
      turns_.pass();
      writer.write(heads.sums(), keys);
      keys = writer.read_keys(ring_.notes[at.stage], tile);
      ptx::wgmma_wait<0>();
      ptx::pin_registers(dots);
      free_stage(at, arrives);
      heads.reduce(dots);
      Ring::advance(at, step);
    }
    writer.write(heads.sums(), keys);
    if ((own_rows ? 0 : tiles.size() % kScorers) == index_) turns_.await();
  }

  const Params& params_;
  Ring& ring_;
  QueryTiles<kScorers * Shape::kColumns>& queries_;
  uint64_t first_keys_ = opaque_descriptor(ring_.keys[0]);
  Turns<kScorers> turns_;
  int index_;
  uint32_t tiles_done_ = 0;  // Modulo two laps of the ring.
};

}  // namespace sparsemla::gpu::sm90::scores
