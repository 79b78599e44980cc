// How scoring is divided among a fixed number of thread blocks, by the lengths that are on the device.
//
// Each request gets an estimated cost. The costs are laid end to end and each block takes an equal stretch. The
// estimate only steers the balance: whatever it says, every candidate of every row falls in exactly one item.
#pragma once

#include <cmath>
#include <cstdint>

#include "backends/problems/indexer.h"
#include "core/divisor.h"
#include "core/portable.h"

#ifdef __CUDACC__
#include "backends/cuda/ptx/math.cuh"
#endif

namespace sparsemla::gpu {

// Tile `t` of a request is its keys [64 t, 64 t + 64).
inline constexpr int kScoreTile = 64;

// For a value of at least 1. On the device its last bit may be wrong.
SPARSEMLA_PORTABLE float rough_reciprocal(float value) {
#ifdef __CUDA_ARCH__
  return ptx::rcp_approx(value);
#else
  return 1 / value;
#endif
}

// Rows of one request that are scored together, in one pass over some tiles. Neither range is empty.
struct ScoreItem {
  Request request;
  Range rows;
  Range tiles;
};

// One block's stretch of the cost, counted from where the cost of request `first_request` begins.
struct ScoreShare {
  int32_t first_request = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

// Estimates, in any one unit.
struct ScoreCosts {
  int32_t row = 1;     // Of scoring a tile for one row.
  int32_t load = 1;    // The least that a tile costs.
  int32_t change = 0;  // For the block in which a request begins, of turning to it from the one before.
  int32_t lead = 0;    // What the first block gets done before the last one starts.
};

class ScoreSchedule {
 public:
  ScoreSchedule() = default;

  // An item has up to `group_rows` rows.
  ScoreSchedule(Range rows, int32_t group_rows, ScoreCosts costs)
      : rows_(rows), group_rows_(group_rows), costs_(costs) {}

  // The stretch of a block, counted from the first request. Blocks start in order and most are on time, so a stretch is
  // shorter than the first by the lead times the square of its place in the grid.
  SPARSEMLA_PORTABLE ScoreShare share_of_block(int64_t total_cost, int block, int blocks) const {
    const float per_block = rough_reciprocal(static_cast<float>(blocks));
    const float mean = static_cast<float>(total_cost) * per_block;
    const float surplus = fminf(static_cast<float>(costs_.lead), 0.5F * mean) * (1.0F / 3);  // Of the first block.
    // Neighbours must round alike, so the compiler gets no sum that it could fuse.
    const auto start_of = [&](int index) {
      const float place = static_cast<float>(index) * per_block;
      const float ahead = surplus * static_cast<float>(index) * fmaf(-place, place, 1);
      return (static_cast<int64_t>(mean) + 1) * index + static_cast<int32_t>(ahead);
    };
    // The last block makes up for the rounding.
    return {0, start_of(block), block + 1 == blocks ? total_cost : min_of(start_of(block + 1), total_cost)};
  }

  SPARSEMLA_PORTABLE int64_t cost(const ScoringView& scoring, const Request& request) const {
    const Range rows = rows_of(request);
    if (rows.empty()) return 0;
    const uint32_t first_and_last = static_cast<uint32_t>(candidates(scoring, request, rows.begin).size()) +
                                    static_cast<uint32_t>(candidates(scoring, request, rows.end - 1).size());
    const uint32_t tiles = first_and_last / (2 * kScoreTile) + kStartUpTiles;
    const int32_t tile_cost = max_of(min_of(rows.size(), group_rows_.value()) * costs_.row, costs_.load);
    return int64_t{tiles} * tile_cost * groups_in(rows) + costs_.change;
  }

  // Goes on while `visit` returns true.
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

  // A short way to the first item of a share that starts in a request with one group of rows, whose cost is `whole`.
  // It leaves the rest in `share`. For other requests it changes nothing, and the item has no tiles.
  SPARSEMLA_PORTABLE ScoreItem take_first_item(const ScoringView& scoring, const Request& request, int64_t whole,
                                               ScoreShare& share) const {
    if (rereads_keys(request)) return {};
    const Range rows = rows_of(request);
    const Range tiles = tiles_of(scoring, request, rows);
    const Range part = part_of(share, whole);
    share = {share.first_request + 1, share.begin - whole, share.end - whole};
    return {request, rows, {tile_at(tiles, part.begin), tile_at(tiles, part.end)}};
  }

  // Whether several items of a request read the same keys.
  SPARSEMLA_PORTABLE bool rereads_keys(const Request& request) const {
    return rows_of(request).size() > group_rows_.value();
  }

  // For a row that the request has. That spares a late block's plan the branches of ScoringView::candidates.
  SPARSEMLA_PORTABLE static Range candidates(const ScoringView& scoring, const Request& request, int32_t row) {
    const Token token{request, row - request.first_row};
    const int32_t seen = token.position() < 0 ? 0 : scoring.causal ? token.visible() : request.length();
    return scoring.bounds.of(row, min_of(scoring.kpool.quotient(seen), scoring.cache.capacity()));
  }

 private:
  static constexpr int kStartUpTiles = 2;  // What loading an item's queries is worth.
  static constexpr int kFractionBits = 24;
  static constexpr int32_t kWhole = 1 << kFractionBits;

  // A fraction never falls as its position grows, so neighbouring blocks agree on the cut between them. The margin
  // outweighs the rounding, so the request's end gives the whole.
  SPARSEMLA_PORTABLE Range part_of(const ScoreShare& share, int64_t whole) const {
    constexpr float kWholeWithMargin = kWhole * (1 + 0x1p-20F);
    const float scale = kWholeWithMargin * rough_reciprocal(static_cast<float>(whole - costs_.change));
    const auto fraction = [&](int64_t position) {
      return static_cast<int32_t>(fminf(fmaxf(static_cast<float>(position - costs_.change) * scale, 0), kWhole));
    };
    return {fraction(share.begin), fraction(share.end)};
  }

  SPARSEMLA_PORTABLE static int32_t tile_at(Range tiles, int32_t fraction) {
    return tiles.begin + static_cast<int32_t>((int64_t{fraction} * tiles.size()) >> kFractionBits);
  }

  SPARSEMLA_PORTABLE Range rows_of(const Request& request) const {
    return rows_.intersect({request.first_row, request.first_row + request.new_tokens});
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

  // Causal groups of rows get longer at a steady rate, so pairs taken from both ends all cost the same.
  // A block that has part of a pair takes that part of both its groups.
  template <class Visit>
  SPARSEMLA_PORTABLE bool visit_part(const ScoringView& scoring, const Request& request, Range part,
                                     Visit& visit) const {
    const Range all_rows = rows_of(request);
    const int32_t groups = groups_in(all_rows);
    const int64_t from = int64_t{part.begin} * groups;
    const int64_t to = int64_t{part.end} * groups;
    for (auto place = static_cast<int32_t>(from >> kFractionBits) & ~1; place < groups; ++place) {
      const int64_t pair_begin = int64_t{place & ~1} << kFractionBits;
      if (pair_begin >= to) break;
      const int32_t group = place % 2 == 0 ? place / 2 : groups - 1 - place / 2;
      const int32_t first_row = all_rows.begin + group * group_rows_.value();
      const Range rows{first_row, first_row + min_of(group_rows_.value(), all_rows.end - first_row)};
      const Range tiles = tiles_of(scoring, request, rows);
      const auto cut = [&](int64_t position) {
        const int64_t in_pair = (position - pair_begin) >> ((place | 1) < groups ? 1 : 0);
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
};

}  // namespace sparsemla::gpu
