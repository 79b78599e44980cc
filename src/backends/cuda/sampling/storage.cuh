// A row's parameters, its division among the CTAs of a cluster, and what each CTA keeps in shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/ptx/shared_memory.cuh"
#include "backends/cuda/sampling/histogram.cuh"
#include "backends/cuda/sampling/order.cuh"
#include "backends/cuda/sampling/plan.h"
#include "backends/problems/sample.h"

namespace sparsemla::gpu::sampling {

struct Filters {
  int32_t top_k;  // 0 keeps all. 1 also stands for the other ways to ask for the first candidate.
  MassFunction softmax;
  float temperature;  // min_p cuts at the best logit plus these two multiplied; nowhere if that is NaN.
  float log_min_p;
  float search_depth;  // No search by mass is expected to end further below the best logit.
  bool has_top_p;
  bool has_nan;  // If so, nothing else counts.
  SampleRule rule;
  Fraction top_p;
  Fraction draw;

  __device__ bool sums_whole_row() const { return rule == SampleRule::kJoint && top_k != 0; }

  __device__ static Filters of(const DrawProblem& problem, int32_t row, int32_t depth) {
    const int32_t top_k = problem.top_k.at(row);
    const float temperature = problem.temperature.at(row);
    const float top_p = problem.top_p.at(row);
    const float min_p = problem.min_p.at(row);
    const uint32_t draw = problem.draw(row, depth);

    const bool greedy = !(temperature > 0.0F) || top_p <= 0.0F || min_p > 1.0F;
    const bool has_top_p = top_p < 1.0F && !greedy;
    // The logits whose probability is below spare / vocabulary add up to less than the mass beyond any target.
    const float spare = has_top_p ? 1.0F - top_p : static_cast<float>(0x80000000 - draw) * 0x1p-31F;
    const int32_t limit = top_k < problem.vocabulary ? max(top_k, 0) : 0;
    return {.top_k = greedy ? 1 : limit,
            .softmax = MassFunction::softmax(temperature, problem.vocabulary),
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

inline constexpr int kListCapacity = 1024;
inline constexpr int kShortlistCapacity = 128;
static_assert(kMaxSegments <= kListCapacity);

// One CTA's slice of its row.
struct RowSlice {
  const uint4* aligned_row;  // Position 0.
  uint32_t first_position;
  Partition partition;
  int32_t first_tile;
  int32_t tiles;
  int32_t last_tile_of_row;
  int32_t partial_tiles[2];  // The row's first and last tile, or -1 for one that the row fills.
};

// What the first pass finds.
struct RowStats {
  float best;             // -inf for a row without candidates.
  float worst;            // Of the candidates that have weight.
  float worst_tile_best;  // Every tile has a value this large.
  float head_floor;       // If there is a head, it has all logits from here up.
};

struct Members {
  Window window;
  int listed;  // The length of the list, if it holds all members of the window; else 0.
};

// The current search. Its window starts with the row's best.
struct Search {
  Members members;
  MassFunction mass_fn;
  float floor;  // Where the root histogram's tail begins.
};

// A draw that was made before the end of the nucleus was known, and that may depend on it.
struct SpeculativeDraw {
  SortKey sort_key = 0;
  Mass through = 0;                      // The running sum at `sort_key`.
  unsigned long long next = UINT64_MAX;  // The next sort key, if listed. The type is the one that atomics take.
};

// The logits of a CTA's slice that may be among the k best. Their sort keys follow the tile cache, in no order.
struct Candidates {
  uint32_t count = 0;
  uint32_t capacity = 0;
  bool replace_slice = false;  // They have all members of every later window.
  bool fit_in_list = false;    // Those of the whole cluster do.
};

// A mass that is known to lie between two ends.
struct MassRange {
  Mass least;
  Mass most;

  __device__ MassRange times(Fraction fraction) const {
    return {fraction_of(least, fraction), fraction_of(most, fraction)};
  }
};

// The state of head.cuh and head_search.cuh.
struct Head {
  uint32_t lengths[kWarpSize];
  union {
    float2 samples[kWarps];
    Mass warp_masses[kWarps];
  };
  ThresholdBin bins[4];
  MassRange needed;  // top_p * Z, or Z without top_p. Both are 0 if the head may not hold the token.
  MassRange kept;
  SortKey token;
  float tail_unit;
};

struct alignas(16) ListedTile {
  const uint4* address;
  int32_t local;
  float floor;  // Its members are not below this.
};

// CTA-uniform state is kept here too, which leaves the registers to the passes. Other CTAs read `segment_keys`,
// `slice_stats`, `candidates.count`, `gathered`, `local_list`, the histograms and the reducer.
struct Storage {
  int32_t row;
  RowSlice slice;
  Filters filters;
  RowStats stats;
  Search search;
  SpeculativeDraw speculation;
  Candidates candidates;
  Head head;
  Mass row_mass;                                                      // If the filters need it.
  uint4 partial_tiles[2][kTileSize * sizeof(float) / sizeof(uint4)];  // Copies padded with -inf.
  Key segment_keys[kMaxSegments];
  uint4 slice_stats;  // The RowStats of this CTA's slice, as minima of keys.
  Reducer reducer;
  union {
    Histogram root;  // Of a search's whole window: filled once for all its targets.
    ListedTile listed_tiles[kThreads];
  };
  union {
    Histogram inner;                    // Of a narrower window.
    SortKey local_list[kListCapacity];  // The members that this CTA has found.
  };
  uint32_t gathered;
  uint32_t pulled;
  uint32_t tiles_listed;
  uint32_t shortlisted;
  int32_t last_listed;          // The list's length at the end of the last search.
  SortKey list[kListCapacity];  // The members from all CTAs, in no order.
  union {
    SortKey shortlist[kShortlistCapacity];
    alignas(16) uint32_t maxima_counts[kBins / 4];  // A histogram of the segments' maxima.
  };
  alignas(16) SortKey sorted[kShortlistCapacity];
};

__device__ __forceinline__ Storage& storage() { return shared_storage<Storage>(); }

__device__ __forceinline__ Mass mass_at(SortKey sort_key) { return storage().search.mass_fn.mass(value_at(sort_key)); }

// The copy of a CTA's first tiles, which follows the storage. A thread reads only what it copied there itself.
__device__ __forceinline__ uint4* tile_cache() { return reinterpret_cast<uint4*>(&storage() + 1); }

}  // namespace sparsemla::gpu::sampling
