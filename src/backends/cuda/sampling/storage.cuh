// How a row is divided among the blocks of a team, and what each block keeps in shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/ptx/shared_memory.cuh"
#include "backends/cuda/sampling/histogram.cuh"
#include "backends/cuda/sampling/order.cuh"
#include "backends/problems/sample.h"

namespace sparsemla::gpu::sampling {

struct Filters {
  int32_t top_k;  // 0 keeps all. 1 also stands for the other ways to ask for the first candidate.
  Weigher softmax;
  float temperature;  // min_p cuts at the best logit plus these two multiplied; nowhere if that is NaN.
  float log_min_p;
  float search_depth;  // No search by mass is expected to end further below the best logit.
  bool has_top_p;
  bool has_nan;  // If so, nothing else counts.
  SampleRule rule;
  Fraction top_p;
  Fraction draw;

  __device__ bool sums_whole_row() const { return rule == SampleRule::kJoint && top_k != 0; }

  __device__ static Filters of(const SampleProblem& problem, int32_t row) {
    const int32_t top_k = problem.top_k.at(row);
    const float temperature = problem.temperature.at(row);
    const float top_p = problem.top_p.at(row);
    const float min_p = problem.min_p.at(row);
    const uint32_t draw = problem.draw(row);

    const bool greedy = !(temperature > 0.0F) || top_p <= 0.0F || min_p > 1.0F;
    const bool has_top_p = top_p < 1.0F && !greedy;
    // The logits that weigh under spare / vocabulary add up to less than the share that lies beyond every target.
    const float spare = has_top_p ? 1.0F - top_p : static_cast<float>(0x80000000 - draw) * 0x1p-31F;
    const int32_t limit = top_k < problem.vocabulary ? max(top_k, 0) : 0;
    return {.top_k = greedy ? 1 : limit,
            .softmax = Weigher::softmax(temperature, problem.vocabulary),
            .temperature = temperature,
            .log_min_p = min_p > 0.0F && !greedy ? logf(min_p) : kNaN,
            .search_depth = temperature * __logf(__fdividef(static_cast<float>(problem.vocabulary), spare)),
            .has_top_p = has_top_p,
            .has_nan = problem.has_nan_parameter(row),
            .rule = has_top_p ? problem.rule : SampleRule::kMinPFirst,  // The rules differ only in top_p's sum.
            .top_p = __float2ull_rz(top_p * 0x1p64F),
            .draw = Fraction{draw} << 33};
  }
};

// A tile is what a warp reads at once. A segment is a run of tiles whose best key is remembered.
inline constexpr int kTileBits = 8;
inline constexpr int kTileSize = 1 << kTileBits;
inline constexpr int kListCapacity = 1024;
inline constexpr int kMaxSegments = kListCapacity;
inline constexpr int kShortlistCapacity = 128;

// The same for all rows of a call. Each block takes a run of whole segments.
struct Split {
  int32_t segment_shift;  // log2 of a segment's tiles.
  int32_t segments_per_block;
  int32_t stashed_tiles;  // How many of its tiles a block copies to shared memory. It reads the rest again.
};

// One block's part of its row.
struct RowPart {
  const uint4* aligned_row;  // Position 0.
  uint32_t first_position;
  Split split;
  int32_t first_tile;
  int32_t tiles;
  int32_t last_tile_of_row;
  int32_t ragged_tiles[2];  // The row's first and last tile, or -1 for one that the row fills.
};

// What the first pass finds.
struct Survey {
  float best;             // -inf for a row without candidates.
  float worst;            // Of the candidates that have weight.
  float worst_tile_best;  // Every tile has a value this large.
};

struct Members {
  Window window;
  int listed;  // The length of the list, if it holds all members of the window; else 0.
};

// The current search. Its window starts with the row's best.
struct Search {
  Members members;
  Weigher weigher;
  float floor;  // Where the root histogram's tail begins.
};

// A draw that was made before the end of the nucleus was known, and could not be trusted.
struct Guess {
  Place place = 0;
  Mass through = 0;  // The running sum at `place`.
  unsigned long long next =
      UINT64_MAX;  // The place after it, if that was listed. The type is the one that atomics take.
};

// What all threads agree on is kept here too, which leaves the registers to the passes.
// Other blocks read `segment_keys`, `surveyed`, `gathered`, `outbox`, the histograms and the reducer.
struct Storage {
  int32_t row;
  RowPart part;
  Filters filters;
  Survey survey;
  Search search;
  Guess guess;
  Mass row_mass;                                                     // If the filters need it.
  uint4 ragged_tiles[2][kTileSize * sizeof(float) / sizeof(uint4)];  // Copies padded with -inf.
  Key segment_keys[kMaxSegments];
  uint4 surveyed;  // The survey of this block's part, as minima of keys.
  Reducer reducer;
  Histogram root;  // Of a search's whole window: filled once for all its targets.
  union {
    Histogram inner;              // Of a narrower window.
    Place outbox[kListCapacity];  // The members that this block has found.
  };
  uint32_t gathered;
  uint32_t pulled;
  uint32_t shortlisted;
  int32_t last_listed;        // The list's length at the end of the last search.
  Place list[kListCapacity];  // The members from all blocks, in no order.
  Place shortlist[kShortlistCapacity];
  alignas(16) Place sorted[kShortlistCapacity];
};

__device__ __forceinline__ Storage& storage() { return shared_storage<Storage>(); }

__device__ __forceinline__ Mass mass_at(Place place) { return storage().search.weigher.mass(value_at(place)); }

// Follows the storage. A thread reads only what it copied there itself.
__device__ __forceinline__ uint4* stash() { return reinterpret_cast<uint4*>(&storage() + 1); }

}  // namespace sparsemla::gpu::sampling
