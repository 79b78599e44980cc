// The tile scheduler of the attention kernels.
//
// A token group is up to 8 tokens of one request that share their key tiles. A CTA group is the CTAs that hold a token
// group's Q rows between them. A work item is one KV split of a token group. If a group has several splits, each leaves
// a partial.
//
// An even partition cuts every row into the same number of splits, and gives them to the CTA groups round-robin. It
// needs no look at the lengths, and suits lists of about one length. A balanced partition is stream-K: it lays all
// tiles end to end, and gives each CTA group an equal stretch, from a plan that is made on the device. A listed
// partition is round-robin too, but over items that a kernel lists. Only those of its last wave are split.
#pragma once

#include <cstdint>

#include "backends/group_keys.h"
#include "core/divisor.h"

namespace sparsemla::gpu::attention {

inline constexpr int32_t kNoPartial = -1;

// An even partition may have this CTA group too. It runs one tile of the first item to warm up the instruction cache,
// and stores nothing.
inline constexpr int32_t kWarmUpGroup = -1;

struct WorkItem {
  int32_t number = 0;  // Its index in the partition's order, or negative for the warm-up.
  int32_t first_row = 0;
  int32_t tokens = 0;  // 0 once the CTA group has no more work.
  int32_t partial = kNoPartial;
  Range share;  // Even: its split's number. Otherwise its tiles.

  SPARSEMLA_PORTABLE explicit operator bool() const { return tokens > 0; }
  SPARSEMLA_PORTABLE bool is_warm_up() const { return number < 0; }
};

// Where the partials of one row lie. With none, the row was written directly.
struct RowPartials {
  int32_t row = 0;
  int32_t first = 0;
  int32_t count = 0;
  int32_t member = 0;  // The row's index in its token group.
};

struct PlannedRow {
  int64_t start = 0;  // The cost of all earlier groups.
  int32_t tiles = 0;
  int32_t tokens = 0;  // 0 unless the row is the first of a token group.
  int32_t member = 0;
  int16_t first_cta_group = 0;
  int16_t cta_groups = 0;
};

struct PlannedCtaGroup {
  Range rows;         // The first rows of the token groups that it works on lie here.
  int64_t begin = 0;  // Its stretch of the total cost.
  int64_t end = 0;
};

struct WorkPartition {
  Range rows;
  int32_t cta_groups = 1;
  int32_t tile_keys = 0;
  int32_t group_tokens = 1;

  // Even. Several launches may fill one row's partials, each from its own `first_partial` on.
  Divisor splits;
  int32_t split_tiles = 1;   // Every split starts at a multiple of this, unless the row is too long for that.
  int32_t row_partials = 0;  // 0 to write results directly.
  int32_t first_partial = 0;

  // Balanced.
  int32_t item_cost = 2;  // What starting and finishing an item costs, in tiles.
  PlannedRow* planned_rows = nullptr;
  PlannedCtaGroup* planned_cta_groups = nullptr;

  // Listed. It has a partial for each CTA group.
  static constexpr int32_t kMostListedSplits = 8;
  WorkItem* listed_items = nullptr;        // Room for all items and two more waves.
  RowPartials* listed_partials = nullptr;  // `combined_rows()` of them.

  SPARSEMLA_PORTABLE bool balanced() const { return planned_rows != nullptr; }
  SPARSEMLA_PORTABLE bool listed() const { return listed_items != nullptr; }
  SPARSEMLA_PORTABLE bool is_made_on_device() const { return balanced() || listed(); }
  SPARSEMLA_PORTABLE static int32_t balanced_partials(int32_t cta_groups) { return 2 * cta_groups; }

  SPARSEMLA_PORTABLE WorkItem first_item(int32_t cta_group) const {
    if (listed()) return listed_items[cta_group];
    return balanced() ? planned_item(cta_group, planned_cta_groups[cta_group].rows.begin) : even_item(cta_group);
  }

  SPARSEMLA_PORTABLE WorkItem next_item(int32_t cta_group, const WorkItem& item) const {
    if (item.is_warm_up()) return {};
    if (listed()) return listed_items[item.number + cta_groups];
    return balanced() ? planned_item(cta_group, item.number + item.tokens) : even_item(item.number + cta_groups);
  }

  // The item's share of its group's tiles.
  SPARSEMLA_PORTABLE Range tiles_of(const WorkItem& item, int32_t group_tiles) const {
    if (is_made_on_device()) return item.share;
    if (item.is_warm_up()) return {0, min_of(group_tiles, 1)};
    const int32_t split = item.share.begin;
    const int32_t each = max_of(splits.quotient(group_tiles), split_tiles);
    const int32_t longer_splits = max_of(group_tiles - each * splits.value(), 0);
    const int32_t begin = split * each + min_of(split, longer_splits);
    return {min_of(begin, group_tiles), min_of(begin + each + (split < longer_splits ? 1 : 0), group_tiles)};
  }

  // Every row that has partial results is `combined_row(i)` for one i below this.
  SPARSEMLA_PORTABLE int32_t combined_rows() const {
    if (listed()) return cta_groups / 2 * group_tokens;
    if (balanced()) return min_of(rows.size(), cta_groups * group_tokens);
    return row_partials > 0 ? rows.size() : 0;
  }

  SPARSEMLA_PORTABLE RowPartials combined_row(int32_t index) const {
    if (listed()) return listed_partials[index];
    if (!balanced()) return {rows.begin + index, index * row_partials, row_partials, 0};
    if (combined_rows() == rows.size()) {
      const int32_t member = planned_rows[rows.begin + index].member;
      return planned_partials(rows.begin + index - member, member);
    }
    // A CTA group starts at most one token group that it does not finish: its last.
    const int32_t cta_group = index / group_tokens;
    const Range taken = planned_cta_groups[cta_group].rows;
    if (taken.empty() || planned_rows[taken.end - 1].first_cta_group != cta_group) return {};
    return planned_partials(taken.end - 1, index % group_tokens);
  }

  // Planning: measure every row, sum the costs in order into `start`, then place every row and every CTA group.
  SPARSEMLA_PORTABLE PlannedRow measure(const AttentionProblem& problem, int32_t row) const {
    const Token token = problem.token(row);
    const int32_t member = token.index % group_tokens;
    if (member > 0) return {.member = member};
    const int32_t tokens = clamp_to(min_of(token.request.new_tokens - token.index, rows.end - row), 1, group_tokens);
    return {.tiles = GroupKeys(problem, token, tokens).tiles(tile_keys), .tokens = tokens};
  }

  SPARSEMLA_PORTABLE int64_t cost_of(const PlannedRow& row) const { return row.tokens > 0 ? row.tiles + item_cost : 0; }

  // A shorter stretch than the least would spend more on its partial result than it saves.
  SPARSEMLA_PORTABLE int64_t stretch_for(int64_t total_cost) const {
    return max_of<int64_t>(ceil_div(total_cost, cta_groups), item_cost + 2);
  }

  // A token group goes to the CTA groups whose stretches hold its tiles, which follow its fixed cost. Without tiles, it
  // goes to the CTA group that holds the end of that cost.
  SPARSEMLA_PORTABLE void place_row(PlannedRow& row, int64_t stretch) const {
    if (row.tokens == 0) return;
    const int64_t last = row.start + cost_of(row) - 1;
    row.first_cta_group = static_cast<int16_t>(min_of(row.start + item_cost, last) / stretch);
    row.cta_groups = static_cast<int16_t>(last / stretch - row.first_cta_group + 1);
  }

  SPARSEMLA_PORTABLE PlannedCtaGroup place_cta_group(int32_t cta_group, int64_t stretch) const {
    const int64_t begin = cta_group * stretch;
    const int64_t end = begin + stretch;
    const int32_t first = first_row_ending_after(begin);
    int32_t past = first_row_ending_after(end);
    if (past < rows.end && planned_rows[past].start + item_cost < end) ++past;
    return {{first, past}, begin, end};
  }

  // Listing: `threads` threads end the lists of so many items, and each item is listed, with all of its tiles. No two
  // of these calls write the same entry.
  SPARSEMLA_PORTABLE void end_lists(int32_t items, int32_t thread, int32_t threads) const {
    const int32_t last_items = items % cta_groups;
    const int32_t last_splits = listed_splits(last_items);
    for (int32_t i = last_items * last_splits + thread; i < 2 * cta_groups; i += threads)
      listed_items[listed_number(items / cta_groups + i / cta_groups, i % cta_groups)] = {};
    for (int32_t i = (last_splits > 1 ? last_items * group_tokens : 0) + thread; i < combined_rows(); i += threads)
      listed_partials[i] = {};
  }

  SPARSEMLA_PORTABLE void list_item(WorkItem item, int32_t rank, int32_t items) const {
    const int32_t wave = rank / cta_groups;
    const int32_t in_wave = rank % cta_groups;
    const int32_t tiles = item.share.end;
    const int32_t item_splits = listed_splits(items - wave * cta_groups);
    for (int32_t split = 0; split < item_splits; ++split) {
      item.number = listed_number(wave, in_wave * item_splits + split);
      item.partial = item_splits > 1 ? in_wave * item_splits + split : kNoPartial;
      item.share = {tiles * split / item_splits, tiles * (split + 1) / item_splits};
      listed_items[item.number] = item;
    }
    for (int32_t member = 0; member < group_tokens && item_splits > 1; ++member) {
      listed_partials[in_wave * group_tokens + member] =
          member < item.tokens ? RowPartials{item.first_row + member, in_wave * item_splits, item_splits, member}
                               : RowPartials{};
    }
  }

 private:
  SPARSEMLA_PORTABLE int32_t listed_splits(int32_t items_left) const {
    return clamp_to(cta_groups / max_of(items_left, 1), 1, kMostListedSplits);
  }

  // Every other wave runs backward, which evens out items that shrink or grow with their rank.
  SPARSEMLA_PORTABLE int32_t listed_number(int32_t wave, int32_t in_wave) const {
    return wave * cta_groups + (wave % 2 == 0 ? in_wave : cta_groups - 1 - in_wave);
  }

  // A token group that CTA groups a to b share takes partials 2a + 1 to a + b + 1. The next one starts at CTA group b
  // or later, and so finds its own free.
  SPARSEMLA_PORTABLE static int32_t first_planned_partial(const PlannedRow& group) {
    return 2 * group.first_cta_group + 1;
  }

  SPARSEMLA_PORTABLE RowPartials planned_partials(int32_t first_row, int32_t member) const {
    const PlannedRow& group = planned_rows[first_row];
    if (group.cta_groups < 2 || member >= group.tokens) return {};
    return {first_row + member, first_planned_partial(group), group.cta_groups, member};
  }

  SPARSEMLA_PORTABLE int32_t first_row_ending_after(int64_t cost) const {
    int32_t low = rows.begin;
    for (int32_t high = rows.end; low < high;) {
      const int32_t middle = low + (high - low) / 2;
      if (planned_rows[middle].start + cost_of(planned_rows[middle]) > cost) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  SPARSEMLA_PORTABLE WorkItem even_item(int32_t number) const {
    const int32_t row = splits.quotient(max_of(number, 0));
    if (row >= rows.size()) return {};
    const int32_t split = splits.remainder(max_of(number, 0));
    const int32_t partial = row_partials > 0 ? row * row_partials + first_partial + split : kNoPartial;
    return {number, rows.begin + row, 1, partial, {split, split + 1}};
  }

  SPARSEMLA_PORTABLE WorkItem planned_item(int32_t cta_group, int32_t row) const {
    const PlannedCtaGroup& share = planned_cta_groups[cta_group];
    // Stepping from one token group to the next lands inside a group only if the row offsets are out of order.
    while (row < share.rows.end && planned_rows[row].tokens == 0) ++row;
    if (row >= share.rows.end) return {};
    const PlannedRow& group = planned_rows[row];
    const int64_t first_tile = group.start + item_cost;
    const Range tiles{static_cast<int32_t>(clamp_to<int64_t>(share.begin - first_tile, 0, group.tiles)),
                      static_cast<int32_t>(clamp_to<int64_t>(share.end - first_tile, 0, group.tiles))};
    const int32_t partial =
        group.cta_groups > 1 ? first_planned_partial(group) + cta_group - group.first_cta_group : kNoPartial;
    return {row, row, group.tokens, partial, tiles};
  }
};

}  // namespace sparsemla::gpu::attention
