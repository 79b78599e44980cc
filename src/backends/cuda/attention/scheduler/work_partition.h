// Who attends to what. A *team* is the thread blocks that hold the heads of one group of tokens between them, and an
// *item* is some of one group's key tiles. A group cut into several items leaves partial results in *slots*.
//
// An even partition cuts every row into the same number of parts and deals them to the teams in turn. It needs no
// look at the lengths, and suits lists of about one length. A balanced partition lays all groups' tiles end to end and
// gives each team an equal stretch, from a plan that is made on the device.
#pragma once

#include <cstdint>

#include "backends/group_keys.h"
#include "core/divisor.h"

namespace sparsemla {

inline constexpr int32_t kNoSlot = -1;

// An even partition may have this team too. It *rehearses* one tile of the first item, and its result is dropped.
inline constexpr int32_t kRehearsingTeam = -1;

struct WorkItem {
  int32_t number = 0;  // Its place in the partition's order; negative for a rehearsal.
  int32_t first_row = 0;
  int32_t tokens = 0;  // 0 once the team has no more work.
  int32_t slot = kNoSlot;
  Range share;  // Even: its part's number. Balanced: its tiles.

  SPARSEMLA_PORTABLE explicit operator bool() const { return tokens > 0; }
  SPARSEMLA_PORTABLE bool is_rehearsal() const { return number < 0; }
};

// Where the partial results of one row lie. With no slots the row was written directly.
struct RowSlots {
  int32_t row = 0;
  int32_t first = 0;
  int32_t count = 0;
  int32_t member = 0;  // The row's place in its group.
};

struct PlannedRow {
  int64_t start = 0;  // The cost of all earlier groups.
  int32_t tiles = 0;
  int32_t tokens = 0;  // 0 unless the row leads a group.
  int32_t member = 0;
  int16_t first_team = 0;
  int16_t teams = 0;
};

struct PlannedTeam {
  Range rows;         // The leaders of the groups that it takes part in lie here.
  int64_t begin = 0;  // Its stretch of the total cost.
  int64_t end = 0;
};

struct WorkPartition {
  Range rows;
  int32_t teams = 1;
  int32_t tile_keys = 0;
  int32_t group_tokens = 1;

  // Even. Several launches may fill one row's slots, each from its own `first_slot` on.
  Divisor parts;
  int32_t least_part_tiles = 1;  // A short row leaves its last parts empty rather than go below this.
  int32_t row_slots = 0;         // 0 to write results directly.
  int32_t first_slot = 0;

  // Balanced.
  int32_t item_cost = 2;  // What starting and finishing an item costs, in tiles.
  PlannedRow* planned_rows = nullptr;
  PlannedTeam* planned_teams = nullptr;

  SPARSEMLA_PORTABLE bool balanced() const { return planned_rows != nullptr; }
  SPARSEMLA_PORTABLE static int32_t balanced_slots(int32_t teams) { return 2 * teams; }

  SPARSEMLA_PORTABLE WorkItem first_item(int32_t team) const {
    return balanced() ? planned_item(team, planned_teams[team].rows.begin) : even_item(team);
  }

  SPARSEMLA_PORTABLE WorkItem next_item(int32_t team, const WorkItem& item) const {
    if (item.is_rehearsal()) return {};
    return balanced() ? planned_item(team, item.number + item.tokens) : even_item(item.number + teams);
  }

  // The item's share of its group's tiles.
  SPARSEMLA_PORTABLE Range tiles_of(const WorkItem& item, int32_t group_tiles) const {
    if (balanced()) return item.share;
    if (item.is_rehearsal()) return {0, min_of(group_tiles, 1)};
    // Divisions by anything but `parts` are slow on a GPU, and rarely needed.
    const bool uses_all = group_tiles > (int64_t{parts.value()} - 1) * least_part_tiles;
    const int32_t used_parts = uses_all ? parts.value() : ceil_div(group_tiles, least_part_tiles);
    const int32_t part = item.share.begin;
    if (part >= used_parts) return {};
    const int32_t each = uses_all ? parts.quotient(group_tiles) : group_tiles / used_parts;
    const int32_t longer_parts = group_tiles - each * used_parts;
    const int32_t begin = part * each + min_of(part, longer_parts);
    return {begin, begin + each + (part < longer_parts ? 1 : 0)};
  }

  // Every row that has partial results is `merged_row(i)` for one i below this.
  SPARSEMLA_PORTABLE int32_t merged_rows() const {
    if (balanced()) return min_of(rows.size(), teams * group_tokens);
    return row_slots > 0 ? rows.size() : 0;
  }

  SPARSEMLA_PORTABLE RowSlots merged_row(int32_t index) const {
    if (!balanced()) return {rows.begin + index, index * row_slots, row_slots, 0};
    if (merged_rows() == rows.size()) {
      const int32_t member = planned_rows[rows.begin + index].member;
      return planned_slots(rows.begin + index - member, member);
    }
    // A team starts at most one group that it does not finish: its last.
    const int32_t team = index / group_tokens;
    const Range led = planned_teams[team].rows;
    if (led.empty() || planned_rows[led.end - 1].first_team != team) return {};
    return planned_slots(led.end - 1, index % group_tokens);
  }

  // Planning: measure every row, sum the costs in order into `start`, then place every row and every team.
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
    return max_of<int64_t>(ceil_div(total_cost, teams), item_cost + 2);
  }

  // A group goes to the teams whose stretches hold its tiles, which follow its fixed cost. Without tiles it goes to the
  // team that holds the end of that cost.
  SPARSEMLA_PORTABLE void place_row(PlannedRow& row, int64_t stretch) const {
    if (row.tokens == 0) return;
    const int64_t last = row.start + cost_of(row) - 1;
    row.first_team = static_cast<int16_t>(min_of(row.start + item_cost, last) / stretch);
    row.teams = static_cast<int16_t>(last / stretch - row.first_team + 1);
  }

  SPARSEMLA_PORTABLE PlannedTeam place_team(int32_t team, int64_t stretch) const {
    const int64_t begin = team * stretch;
    const int64_t end = begin + stretch;
    const int32_t first = first_row_ending_after(begin);
    int32_t past = first_row_ending_after(end);
    if (past < rows.end && planned_rows[past].start + item_cost < end) ++past;
    return {{first, past}, begin, end};
  }

 private:
  // A group that teams a to b share takes slots 2a + 1 to a + b + 1, so the next one, from team b on, finds its own
  // free.
  SPARSEMLA_PORTABLE static int32_t first_planned_slot(const PlannedRow& leader) { return 2 * leader.first_team + 1; }

  SPARSEMLA_PORTABLE RowSlots planned_slots(int32_t leader_row, int32_t member) const {
    const PlannedRow& leader = planned_rows[leader_row];
    if (leader.teams < 2 || member >= leader.tokens) return {};
    return {leader_row + member, first_planned_slot(leader), leader.teams, member};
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
    const int32_t row = parts.quotient(max_of(number, 0));
    if (row >= rows.size()) return {};
    const int32_t part = parts.remainder(max_of(number, 0));
    const int32_t slot = row_slots > 0 ? row * row_slots + first_slot + part : kNoSlot;
    return {number, rows.begin + row, 1, slot, {part, part + 1}};
  }

  SPARSEMLA_PORTABLE WorkItem planned_item(int32_t team, int32_t row) const {
    const PlannedTeam& share = planned_teams[team];
    // Only disordered offsets make a walk from leader to leader land on another row.
    while (row < share.rows.end && planned_rows[row].tokens == 0) ++row;
    if (row >= share.rows.end) return {};
    const PlannedRow& leader = planned_rows[row];
    const int64_t first_tile = leader.start + item_cost;
    const Range tiles{static_cast<int32_t>(clamp_to<int64_t>(share.begin - first_tile, 0, leader.tiles)),
                      static_cast<int32_t>(clamp_to<int64_t>(share.end - first_tile, 0, leader.tiles))};
    const int32_t slot = leader.teams > 1 ? first_planned_slot(leader) + team - leader.first_team : kNoSlot;
    return {row, row, leader.tokens, slot, tiles};
  }
};

}  // namespace sparsemla
