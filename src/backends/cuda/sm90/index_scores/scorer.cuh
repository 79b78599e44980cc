// The warpgroups that multiply key tiles by queries.
#pragma once

#include <cstdint>

#include "backends/cuda/common/async_copy.cuh"
#include "backends/cuda/sm90/index_scores/head_sums.cuh"
#include "backends/cuda/sm90/index_scores/score_writer.cuh"
#include "backends/cuda/sm90/index_scores/storage.cuh"
#include "backends/cuda/sm90/ptx/bulk_copy.cuh"
#include "backends/cuda/sm90/ptx/wgmma_e4m3.cuh"

namespace sparsemla::sm90::scores {

// If an item's rows fit one product, the scorers take its tiles by turns. If not, each has rows of its own and takes
// every tile. Either way they take turns on the tensor cores, so that one sums heads while the other multiplies.
template <int kHeads, int kMaxColumns>
class Scorer {
 public:
  __device__ __forceinline__ Scorer(const Params& params, Storage<kMaxColumns>& shared, int index)
      : params_(params), ring_(shared.ring), queries_(shared.queries), index_(index) {}

  __device__ __forceinline__ void score(const gpu::ScoreItem& item) {
    score_in_narrowest_product<max_of(kHeads, kMinColumns)>(item);
  }

 private:
  static constexpr int kMinColumns = 64;  // Narrower products take as long, since the keys must be read.
  using AllScorers = gpu::NamedBarrier<1, kScorerThreads>;

  __device__ __forceinline__ void free_stage() {
    ring_.barriers.freed[at_.stage].arrive_for_warp();
    at_.advance(kStages);
  }

  __device__ __forceinline__ void await_turn() const {
    if (X_TURNS) asm volatile("bar.sync %0, 256;" ::"r"(2 + index_) : "memory");
  }
  __device__ __forceinline__ void pass_turn() const {
    if (X_TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(2 + (index_ + 1) % kScorers) : "memory");
  }

  template <int kColumns>
  __device__ __forceinline__ void score_in_narrowest_product(const gpu::ScoreItem& item) {
    if constexpr (kColumns < kMaxColumns) {
      if (item.rows.size() * kHeads > kColumns) return score_in_narrowest_product<2 * kColumns>(item);
    }
    score_tiles<Columns<kHeads, kColumns>>(item);
  }

  // Heads and tokens that are not there become zeros.
  template <class Columns>
  __device__ __forceinline__ void load_queries(const gpu::ScoreItem& item, int products) {
    const Range rows = item.rows;
    const ScoringView& scoring = params_.job.scoring;
    const int thread = static_cast<int>(threadIdx.x);
    const int piece = thread % gpu::kScorePieces;
    const bool in_width = piece * gpu::kPieceBytes < scoring.cache.layout.width();
    AllScorers::sync();
#pragma unroll 2
    for (unsigned place = thread / gpu::kScorePieces; place < products * Columns::kCount;
         place += kScorerThreads / gpu::kScorePieces) {
      const int32_t row = rows.begin + place / kHeads;
      const int head = place % kHeads;
      const bool wanted = row < rows.end && head < scoring.heads;
      const int column = place - place % Columns::kCount + column_of(place % Columns::kCount, Columns::kCount);
      gpu::copy_async<gpu::kPieceBytes>(gpu::shared_address(queries_.heads + gpu::swizzled_offset(column, piece)),
                                        scoring.q.row(row, head) + piece * gpu::kPieceBytes, wanted && in_width);
      if (piece == 0) {
        gpu::copy_async<sizeof(float)>(gpu::shared_address(queries_.weights + place), scoring.weights.row(row) + head,
                                       wanted);
      }
    }
    gpu::commit_copies();
    if (thread < rows.size()) {
      queries_.candidates[thread] = gpu::ScoreSchedule::candidates(scoring, item.request, rows.begin + thread);
    }
    gpu::wait_for_copies<0>();
    fence_async_proxy();
    AllScorers::sync();
  }

  template <int kSums>
  __device__ __forceinline__ void start_product(float (&dots)[kSums], uint64_t queries) {
    const uint64_t keys = swizzled_descriptor(gpu::shared_address(ring_.keys[at_.stage]));
    pin_registers(dots);
    fence_products();
    wgmma_e4m3<false>(dots, keys, queries);
#pragma unroll
    for (int channel = kE4m3ProductDepth; channel < gpu::kScoreRowBytes; channel += kE4m3ProductDepth) {
      wgmma_e4m3<true>(dots, advance_descriptor(keys, channel), advance_descriptor(queries, channel));
    }
    commit_products();
  }

  template <class Columns>
  __device__ __forceinline__ void score_tiles(const gpu::ScoreItem& item) {
    const bool own_rows = Columns::kCount == kMaxColumns && item.rows.size() > Columns::kTokens;
    load_queries<Columns>(item, own_rows ? kScorers : 1);
    const int first_column = own_rows ? index_ * Columns::kCount : 0;
    const uint64_t queries =
        swizzled_descriptor(gpu::shared_address(queries_.heads + first_column * gpu::kScoreRowBytes));
    const int first_token = first_column / kHeads;
    HeadSums<Columns> sums(queries_.weights + first_column);
    const ScoreWriter<Columns> writer(params_.job, {item.rows.begin + first_token, item.rows.end},
                                      queries_.candidates + first_token);
    if (threadIdx.x == 0) TRACE(6);
    float dots[2 * Columns::kSlots];
    LaneKeys keys;
    // Turns go round from the last scorer to the first, which also ends each item with the turn it began with.
    if (index_ == kScorers - 1) pass_turn();
    int owner = 0;
#pragma unroll 1
    for (int32_t tile = item.tiles.begin; tile < item.tiles.end; ++tile) {
      ring_.barriers.await_filled(at_);
#ifdef X_TRACE
      if (threadIdx.x == 0 && tile == item.tiles.begin) TRACE(7);
      if (threadIdx.x == 0 && tile == item.tiles.end - 1) TRACE(8);
#endif
      if (own_rows || owner == index_) {
        if (!params_.mapped) fence_async_proxy();
        await_turn();
        start_product(dots, queries);
        if (X_TURNS == 1) pass_turn();
        writer.write(sums.totals(), keys);
        keys = LaneKeys::read(ring_.notes[at_.stage], tile);
        wait_for_products<0>();
        pin_registers(dots);
        if (X_TURNS == 2) pass_turn();
        free_stage();
        sums.reduce(dots);
      } else {
        free_stage();
      }
      if (!own_rows) owner = owner == kScorers - 1 ? 0 : owner + 1;
    }
    writer.write(sums.totals(), keys);
    if (owner == index_) await_turn();
  }

  const Params& params_;
  KeyRing& ring_;
  QueryTiles<kMaxColumns>& queries_;
  int index_;
  gpu::RingPosition at_;
};

}  // namespace sparsemla::sm90::scores
