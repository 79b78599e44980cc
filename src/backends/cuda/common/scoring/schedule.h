// How scoring is divided among a fixed number of thread blocks, by the lengths that are on the device.
//
// Each request gets an estimated cost. The costs are laid end to end and each block takes an equal stretch. The
// estimate only steers the balance: whatever it says, every candidate of every row falls in exactly one item.
#pragma once

#include <cstdint>

#include "backends/problems/indexer.h"
#include "core/divisor.h"
#include "core/portable.h"

namespace sparsemla::gpu {

// Tile `t` of a request is its keys [64 t, 64 t + 64).
inline constexpr int kScoreTile = 64;

// On the device it is a product with a reciprocal: not exact, but it never falls as the dividend grows.
SPARSEMLA_PORTABLE float rough_quotient(float dividend, float divisor) {
#ifdef __CUDA_ARCH__
  return __fdividef(dividend, divisor);
#else
  return dividend / divisor;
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

  // The stretch of a block, counted from the first request.
  SPARSEMLA_PORTABLE static ScoreShare of_block(int64_t total_cost, int block, int blocks) {
    // The last block makes up for the rounding.
    const float mean = rough_quotient(static_cast<float>(total_cost), static_cast<float>(blocks));
    const int64_t each = static_cast<int64_t>(mean) + 1;
    return {0, each * block, block + 1 == blocks ? total_cost : min_of(each * (block + 1), total_cost)};
  }
};

class ScoreSchedule {
 public:
  ScoreSchedule() = default;

  // An item has up to `group_rows` rows. A tile costs `row_cost` for each of them, but `load_cost` at least. The block
  // in which a request begins also pays `change_cost`, for turning to it from the one before.
  ScoreSchedule(Range rows, int32_t group_rows, int32_t row_cost, int32_t load_cost, int32_t change_cost = 0)
      : rows_(rows), group_rows_(group_rows), row_cost_(row_cost), load_cost_(load_cost), change_cost_(change_cost) {}

  SPARSEMLA_PORTABLE int64_t cost(const ScoringView& scoring, const Request& request) const {
    const Range rows = rows_of(request);
    if (rows.empty()) return 0;
    const uint32_t first_and_last = static_cast<uint32_t>(candidates(scoring, request, rows.begin).size()) +
                                    static_cast<uint32_t>(candidates(scoring, request, rows.end - 1).size());
    const uint32_t tiles = first_and_last / (2 * kScoreTile) + kStartUpTiles;
    const int32_t tile_cost = max_of(min_of(rows.size(), group_rows_.value()) * row_cost_, load_cost_);
    return int64_t{tiles} * tile_cost * groups_in(rows) + change_cost_;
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

  SPARSEMLA_PORTABLE static Range candidates(const ScoringView& scoring, const Request& request, int32_t row) {
    return scoring.candidates({request, row - request.first_row});
  }

 private:
  static constexpr int kStartUpTiles = 2;  // What loading an item's queries is worth.
  static constexpr int kFractionBits = 24;
  static constexpr int32_t kWhole = 1 << kFractionBits;

  // Never falls as `part` grows, so neighbouring blocks agree on the cut between them.
  SPARSEMLA_PORTABLE static int32_t fraction(int64_t part, int64_t whole) {
    const float rough = rough_quotient(static_cast<float>(part) * kWhole, static_cast<float>(whole));
    return part >= whole ? kWhole : static_cast<int32_t>(clamp_to<float>(rough, 0, kWhole));
  }

  SPARSEMLA_PORTABLE Range part_of(const ScoreShare& share, int64_t whole) const {
    const int64_t of_tiles = whole - change_cost_;
    return {fraction(share.begin - change_cost_, of_tiles), fraction(share.end - change_cost_, of_tiles)};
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
  int32_t row_cost_ = 1;
  int32_t load_cost_ = 1;
  int32_t change_cost_ = 0;
};

}  // namespace sparsemla::gpu
