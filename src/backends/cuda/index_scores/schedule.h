// How scoring is divided among a persistent grid of CTAs, by the request lengths in device memory.
//
// Each request gets an estimated cost. The costs are laid end to end, and each CTA takes an equal interval, its share.
// The estimate only steers the balance: whatever it says, every candidate of every row falls in exactly one work item.
#pragma once

#include <cmath>
#include <cstdint>

#include "backends/problems/indexer.h"
#include "core/divisor.h"
#include "core/portable.h"

#ifdef __CUDACC__
#include "backends/cuda/ptx/math.cuh"
#endif

namespace sparsemla::gpu::index_scores {

// Tile `t` of a request is its keys [64 t, 64 t + 64).
inline constexpr int kScoreTile = 64;

// For a value of at least 1. On the device its last bit may be wrong.
SPARSEMLA_PORTABLE float approx_reciprocal(float value) {
#ifdef __CUDA_ARCH__
  return ptx::rcp_approx(value);
#else
  return 1 / value;
#endif
}

// A work item: rows of one request that are scored together, in one pass over some tiles. Neither range is empty.
struct ScoreItem {
  Request request;
  Range rows;
  Range tiles;
};

// One CTA's interval of the cost, counted from where the cost of request `first_request` begins.
struct ScoreShare {
  int32_t first_request = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

// Estimates, in any one unit.
struct ScoreCosts {
  int32_t row = 1;           // Scoring one tile for one row.
  int32_t load = 1;          // Loading one tile, which is the least that a tile costs.
  int32_t query_switch = 0;  // Loading new queries, for the CTA in whose share a request begins.
  int32_t head_start = 0;    // What the first CTA gets done before the last one starts.
};

class ScoreSchedule {
 public:
  ScoreSchedule() = default;

  // An item has up to `group_rows` rows.
  ScoreSchedule(Range rows, int32_t group_rows, ScoreCosts costs)
      : rows_(rows), group_rows_(group_rows), costs_(costs) {}

  // The same without the rows that see at most `entries` entries.
  ScoreSchedule without_short_rows(const ScoringView& scoring, int32_t entries) const {
    ScoreSchedule schedule = *this;
    const int64_t tokens =
        entries < scoring.cache.capacity() ? (entries + int64_t{1}) * scoring.kpool.value() : INT32_MAX;
    schedule.least_seen_ = static_cast<int32_t>(min_of<int64_t>(tokens, INT32_MAX));
    schedule.causal_ = scoring.causal;
    return schedule;
  }

  SPARSEMLA_PORTABLE ScoreSchedule for_rows(Range rows) const {
    ScoreSchedule schedule = *this;
    schedule.rows_ = rows;
    return schedule;
  }

  // A CTA's share, counted from the first request. CTAs start in order, and only the last ones are much delayed. So the
  // share of the CTA at fraction x of the grid is shorter than the first one's by head_start * x^2.
  SPARSEMLA_PORTABLE ScoreShare share_of_cta(int64_t total_cost, int cta, int ctas) const {
    const float per_cta = approx_reciprocal(static_cast<float>(ctas));
    const float mean = static_cast<float>(total_cost) * per_cta;
    const float surplus = fminf(static_cast<float>(costs_.head_start), 0.5F * mean) * (1.0F / 3);  // Of the first CTA.
    // Neighbouring CTAs must compute the same boundary, so this leaves the compiler no sum to contract into an FMA.
    const auto start_of = [&](int index) {
      const float x = static_cast<float>(index) * per_cta;
      const float ahead = surplus * static_cast<float>(index) * fmaf(-x, x, 1);
      return (static_cast<int64_t>(mean) + 1) * index + static_cast<int32_t>(ahead);
    };
    // The last CTA makes up for the rounding.
    return {0, start_of(cta), cta + 1 == ctas ? total_cost : min_of(start_of(cta + 1), total_cost)};
  }

  SPARSEMLA_PORTABLE int64_t cost(const ScoringView& scoring, const Request& request) const {
    const Range rows = rows_of(request);
    if (rows.empty()) return 0;
    const uint32_t first_and_last = static_cast<uint32_t>(candidates(scoring, request, rows.begin).size()) +
                                    static_cast<uint32_t>(candidates(scoring, request, rows.end - 1).size());
    const uint32_t tiles = first_and_last / (2 * kScoreTile) + kStartUpTiles;
    const int32_t tile_cost = max_of(min_of(rows.size(), group_rows_.value()) * costs_.row, costs_.load);
    return int64_t{tiles} * tile_cost * groups_in(rows) + costs_.query_switch;
  }

  // Visits the items of a share, for as long as `visit` returns true.
  template <class Visit>
  SPARSEMLA_PORTABLE void for_each_item(const ScoringView& scoring, ScoreShare share, Visit visit) const {
    for (int32_t index = share.first_request; share.end > max_of(share.begin, int64_t{0}); ++index) {
      if (index >= scoring.batch.requests) return;
      const Request request = scoring.batch.request(index);
      const int64_t whole = cost(scoring, request);
      if (whole > 0 && share.begin < whole && !visit_part(scoring, request, part_of(share, whole), visit)) return;
      share.begin -= whole;
      share.end -= whole;
    }
  }

  // A fast path to the first item of a share that starts in `request`, whose cost is `whole`. It leaves the rest in
  // `share`. If the request has more than one group of rows, it changes nothing and the item has no tiles.
  SPARSEMLA_PORTABLE ScoreItem take_first_item(const ScoringView& scoring, const Request& request, int64_t whole,
                                               ScoreShare& share) const {
    const Range rows = rows_of(request);
    if (rows.size() > group_rows_.value()) return {};
    const Range tiles = tiles_of(scoring, request, rows);
    const Range part = part_of(share, whole);
    share = {share.first_request + 1, share.begin - whole, share.end - whole};
    return {request, rows, {tile_at(tiles, part.begin), tile_at(tiles, part.end)}};
  }

  // Whether several items of a request may read the same keys.
  SPARSEMLA_PORTABLE bool rereads_keys(const Request& request) const {
    return request.new_tokens > group_rows_.value();
  }

  // ScoringView::candidates for a row that is known to be the request's. It has fewer branches, which counts in a CTA
  // that starts late and must plan before it can load.
  SPARSEMLA_PORTABLE static Range candidates(const ScoringView& scoring, const Request& request, int32_t row) {
    const Token token{request, row - request.first_row};
    const int32_t seen = token.position() < 0 ? 0 : scoring.causal ? token.visible() : request.length();
    return scoring.bounds.of(row, min_of(scoring.kpool.quotient(seen), scoring.cache.capacity()));
  }

 private:
  static constexpr int kStartUpTiles = 2;  // The cost of loading an item's queries, in tiles.
  static constexpr int kFractionBits = 24;
  static constexpr int32_t kWhole = 1 << kFractionBits;

  // The part of a request that a share covers, as fixed-point fractions of kWhole. The mapping is monotonic, so
  // neighbouring CTAs agree on the cut between them. The margin exceeds the rounding error, so the request's end maps
  // to exactly kWhole.
  SPARSEMLA_PORTABLE Range part_of(const ScoreShare& share, int64_t whole) const {
    constexpr float kWholeWithMargin = kWhole * (1 + 0x1p-20F);
    const float scale = kWholeWithMargin * approx_reciprocal(static_cast<float>(whole - costs_.query_switch));
    const auto fraction = [&](int64_t position) {
      return static_cast<int32_t>(fminf(fmaxf(static_cast<float>(position - costs_.query_switch) * scale, 0), kWhole));
    };
    return {fraction(share.begin), fraction(share.end)};
  }

  SPARSEMLA_PORTABLE static int32_t tile_at(Range tiles, int32_t fraction) {
    return tiles.begin + static_cast<int32_t>((int64_t{fraction} * tiles.size()) >> kFractionBits);
  }

  SPARSEMLA_PORTABLE Range rows_of(const Request& request) const {
    const int32_t surplus = request.length() - least_seen_;
    const int32_t scored = surplus < 0 ? 0 : causal_ && surplus < request.new_tokens ? surplus + 1 : request.new_tokens;
    const int32_t end = request.first_row + request.new_tokens;
    return rows_.intersect({end - scored, end});
  }

  SPARSEMLA_PORTABLE int32_t groups_in(Range rows) const { return group_rows_.quotient(rows.size() - 1) + 1; }

  SPARSEMLA_PORTABLE static Range tiles_of(const ScoringView& scoring, const Request& request, Range rows) {
    // Without bounds, the last row's candidates include all the others'.
    const bool bounded = scoring.bounds.starts != nullptr || scoring.bounds.ends != nullptr;
    Range keys;
    for (int32_t row = bounded ? rows.begin : rows.end - 1; row < rows.end; ++row) {
      keys = keys.hull(candidates(scoring, request, row));
    }
    return keys.empty() ? Range{} : Range{keys.begin / kScoreTile, (keys.end - 1) / kScoreTile + 1};
  }

  // Under a causal mask each group of rows has more keys than the one before, by a constant step. So the groups are
  // paired, first with last and so on inward, and all pairs cost the same. A CTA that has a fraction of a pair takes
  // that fraction of the tiles of both groups.
  template <class Visit>
  SPARSEMLA_PORTABLE bool visit_part(const ScoringView& scoring, const Request& request, Range part,
                                     Visit& visit) const {
    const Range all_rows = rows_of(request);
    const int32_t groups = groups_in(all_rows);
    const int64_t from = int64_t{part.begin} * groups;
    const int64_t to = int64_t{part.end} * groups;
    for (auto order = static_cast<int32_t>(from >> kFractionBits) & ~1; order < groups; ++order) {
      const int64_t pair_begin = int64_t{order & ~1} << kFractionBits;
      if (pair_begin >= to) break;
      const int32_t group = order % 2 == 0 ? order / 2 : groups - 1 - order / 2;
      const int32_t first_row = all_rows.begin + group * group_rows_.value();
      const Range rows{first_row, first_row + min_of(group_rows_.value(), all_rows.end - first_row)};
      const Range tiles = tiles_of(scoring, request, rows);
      const auto cut = [&](int64_t position) {
        const int64_t in_pair = (position - pair_begin) >> ((order | 1) < groups ? 1 : 0);
        return tile_at(tiles, static_cast<int32_t>(clamp_to<int64_t>(in_pair, 0, kWhole)));
      };
      const ScoreItem item{request, rows, {cut(from), cut(to)}};
      if (!item.tiles.empty() && !visit(item)) return false;
    }
    return true;
  }

  Range rows_;
  Divisor group_rows_;
  ScoreCosts costs_;
  int32_t least_seen_ = 0;  // The tokens that a row must see to be scored.
  bool causal_ = false;
};

}  // namespace sparsemla::gpu::index_scores
