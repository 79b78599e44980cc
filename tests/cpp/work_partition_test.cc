#include "backends/cuda/attention/scheduler/work_partition.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>
#include <utility>
#include <vector>

namespace sparsemla::gpu::attention {
namespace {

constexpr int32_t kCapacity = 900;
constexpr int32_t kColumns = 150;

// Whether it is an extra key, and its place in that list.
using Place = std::pair<bool, int32_t>;
using Places = std::multiset<Place>;

// A ragged batch with padding, and a random choice of every option that shapes the lists of keys.
class RandomProblem {
 public:
  explicit RandomProblem(uint32_t seed) : random_(seed) {
    draw_batch();
    problem.heads = 1;
    problem.keys = draw_keys(lengths_, coin());
    problem.keys.bounded_by_request = true;
    if (coin()) problem.extra = draw_keys(extra_lengths_, true);
    draw_mask();
  }

  int32_t draw(int32_t low, int32_t high) { return std::uniform_int_distribution<int32_t>(low, high)(random_); }
  bool coin() { return draw(0, 1) == 1; }

  // From the contract alone. A sparse list holds its own places as indices.
  Places expected(int32_t row) const {
    Places places;
    for (size_t request = 0; request < cache_lengths_.size(); ++request) {
      const int32_t token = row - offsets_[request];
      const int32_t new_tokens = offsets_[request + 1] - offsets_[request];
      const int32_t cached = cache_lengths_[request] - (problem.batch.lengths_include_new ? new_tokens : 0);
      const int32_t position = cached + token;
      if (token < 0 || token >= new_tokens || cache_lengths_[request] < 0 || position < 0) continue;
      for (int32_t key = 0; key < cached + new_tokens && key <= position; ++key) {
        if (is_listed(problem.keys, row, key) && (position - key < window_ || key < prefix_))
          places.insert({false, key});
      }
      for (int32_t key = 0; problem.extra.given && is_listed(problem.extra, row, key); ++key)
        places.insert({true, key});
    }
    return places;
  }

  AttentionProblem problem;

 private:
  static bool is_listed(const KeysView& keys, int32_t row, int32_t place) {
    return place < (keys.sparse ? kColumns : kCapacity) && (keys.lengths == nullptr || place < keys.lengths[row]);
  }

  void draw_batch() {
    offsets_ = {draw(0, 1)};
    for (int32_t request = draw(1, 6); request > 0; --request) {
      offsets_.push_back(offsets_.back() + (coin() ? draw(0, 2) : draw(0, 20)));
      cache_lengths_.push_back(coin() ? draw(-1, 6) : draw(0, kCapacity));
    }
    problem.rows = offsets_.back() + draw(1, 3);
    problem.batch = {offsets_.data(), cache_lengths_.data(), nullptr, static_cast<int32_t>(cache_lengths_.size()),
                     coin()};
  }

  KeysView draw_keys(std::vector<int32_t>& lengths, bool with_lengths) {
    KeysView keys{.given = true, .sparse = coin(), .columns = kColumns};
    keys.cache.table_width = kCapacity;
    for (int32_t row = 0; row < problem.rows && with_lengths; ++row) lengths.push_back(draw(-2, kCapacity + 9));
    keys.lengths = with_lengths ? lengths.data() : nullptr;
    return keys;
  }

  // causal, a window, or window | (causal & padding).
  void draw_mask() {
    const int32_t kind = draw(0, 2);
    window_ = kind == 0 ? INT32_MAX : draw(1, 200);
    prefix_ = kind == 2 ? draw(0, 70) : 0;
    prefixes_.assign(cache_lengths_.size(), prefix_);
    masks::MaskView& mask = problem.mask;
    mask.rules[0] = {.kind = masks::RuleKind::kCausalWindow, .size = Divisor(window_)};
    mask.rules[1] = {masks::RuleKind::kCausal};
    mask.rules[2] = {.kind = masks::RuleKind::kPadding, .values = prefixes_.data()};
    mask.rule_count = 3;
    mask.terms[0] = 0b001;
    mask.terms[1] = 0b110;
    mask.term_count = kind == 2 ? 2 : 1;
  }

  std::mt19937 random_;
  std::vector<int32_t> offsets_, cache_lengths_, lengths_, extra_lengths_, prefixes_;
  int32_t window_ = 0;
  int32_t prefix_ = 0;
};

// Walks every CTA group's items as a kernel does, and notes what each row receives.
class Walk {
 public:
  Walk(const AttentionProblem& problem, const WorkPartition& partition) : problem_(problem), partition_(partition) {
    for (int32_t cta_group = 0; cta_group < partition.cta_groups; ++cta_group) {
      int64_t tiles = 0;
      for (WorkItem item = partition.first_item(cta_group); item; item = partition.next_item(cta_group, item))
        tiles += visit(item);
      most_tiles = std::max(most_tiles, tiles);
    }
  }

  std::map<int32_t, Places> seen;
  std::map<int32_t, int> direct_writes;
  std::map<int32_t, std::set<std::pair<int32_t, int32_t>>> partial_writes;  // Slots and members.
  std::multiset<int32_t> partials;
  int64_t most_tiles = 0;

 private:
  int32_t visit(const WorkItem& item) {
    const GroupKeys group(problem_, problem_.token(item.first_row), item.tokens);
    const Range tiles = partition_.tiles_of(item, group.tiles(partition_.tile_keys));
    if (item.partial != kNoPartial) partials.insert(item.partial);
    for (int32_t member = 0; member < item.tokens; ++member) {
      const int32_t row = item.first_row + member;
      if (item.partial == kNoPartial) {
        ++direct_writes[row];
      } else {
        partial_writes[row].insert({item.partial, member});
      }
      for (int32_t index = tiles.begin; index < tiles.end; ++index) read_tile(group, index, member, seen[row]);
    }
    return tiles.size();
  }

  void read_tile(const GroupKeys& group, int32_t index, int32_t member, Places& places) const {
    const KeyTile tile = group.tile(problem_, index, partition_.tile_keys);
    if (group.hides(problem_, tile)) return;
    for (int32_t place = tile.places.begin; place < tile.places.end; ++place) {
      if (tile.extra || ((group.seen_by(problem_, place) >> member) & 1) != 0) places.insert({tile.extra, place});
    }
  }

  const AttentionProblem& problem_;
  const WorkPartition& partition_;
};

void expect_exact_cover(const RandomProblem& drawn, const WorkPartition& partition, int32_t partial_count) {
  Walk walk(drawn.problem, partition);
  for (const int32_t partial : walk.partials) {
    ASSERT_TRUE(partial >= 0 && partial < partial_count && walk.partials.count(partial) == 1) << "slot " << partial;
  }
  decltype(walk.partial_writes) combined;
  for (int32_t index = 0; index < partition.combined_rows(); ++index) {
    const RowPartials row = partition.combined_row(index);
    for (int32_t split = 0; split < row.count; ++split)
      ASSERT_TRUE(combined[row.row].insert({row.first + split, row.member}).second);
  }
  ASSERT_EQ(combined, walk.partial_writes);
  for (int32_t row = partition.rows.begin; row < partition.rows.end; ++row) {
    ASSERT_EQ(walk.seen[row], drawn.expected(row)) << "row " << row;
    ASSERT_EQ(walk.direct_writes[row] + combined.count(row), 1U) << "row " << row;
  }
}

TEST(WorkPartition, AnEvenOneCoversEachKeyOnce) {
  for (uint32_t seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomProblem drawn(seed);
    const int32_t splits = drawn.draw(1, 20);
    const WorkPartition partition{.rows = {drawn.draw(0, drawn.problem.rows - 1), drawn.problem.rows},
                                  .cta_groups = drawn.draw(1, 40),
                                  .tile_keys = drawn.coin() ? 32 : 64,
                                  .splits = Divisor(splits),
                                  .split_tiles = drawn.draw(1, 4),
                                  .row_partials = splits > 1 ? splits : 0};
    expect_exact_cover(drawn, partition, partition.rows.size() * splits);
  }
}

TEST(WorkPartition, ABalancedOneCoversEachKeyOnceAndSharesTheTilesEqually) {
  for (uint32_t seed = 0; seed < 800 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomProblem drawn(seed);
    const AttentionProblem& problem = drawn.problem;
    std::vector<PlannedRow> rows(problem.rows);
    std::vector<PlannedCtaGroup> cta_groups(drawn.coin() ? drawn.draw(1, 5) : drawn.draw(1, 132));
    const bool can_group = !problem.keys.sparse && !problem.extra.given;
    const WorkPartition partition{.rows = {0, problem.rows},
                                  .cta_groups = static_cast<int32_t>(cta_groups.size()),
                                  .tile_keys = drawn.coin() ? 32 : 64,
                                  .group_tokens = can_group ? drawn.draw(1, kMaxGroupTokens) : 1,
                                  .item_cost = drawn.draw(1, 6),
                                  .planned_rows = rows.data(),
                                  .planned_cta_groups = cta_groups.data()};
    int64_t total_cost = 0;
    for (int32_t row = 0; row < problem.rows; ++row) {
      rows[row] = partition.measure(problem, row);
      rows[row].start = total_cost;
      total_cost += partition.cost_of(rows[row]);
    }
    const int64_t stretch = partition.stretch_for(total_cost);
    for (PlannedRow& row : rows) partition.place_row(row, stretch);
    for (int32_t cta_group = 0; cta_group < partition.cta_groups; ++cta_group)
      cta_groups[cta_group] = partition.place_cta_group(cta_group, stretch);

    expect_exact_cover(drawn, partition, WorkPartition::balanced_partials(partition.cta_groups));
    EXPECT_LE(Walk(problem, partition).most_tiles, stretch);
  }
}

TEST(WorkPartition, AListedOneCoversEachKeyOnce) {
  for (uint32_t seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomProblem drawn(seed);
    const AttentionProblem& problem = drawn.problem;
    const bool can_group = !problem.keys.sparse && !problem.extra.given;
    WorkPartition partition{.rows = {0, problem.rows},
                            .cta_groups = drawn.draw(2, 40),
                            .tile_keys = 64,
                            .group_tokens = can_group ? drawn.draw(1, kMaxGroupTokens) : 1};
    std::vector<WorkItem> items;
    for (int32_t row = 0; row < problem.rows; ++row) {
      const PlannedRow group = partition.measure(problem, row);
      if (group.tokens > 0) items.push_back({.first_row = row, .tokens = group.tokens, .share = {0, group.tiles}});
    }
    const auto count = static_cast<int32_t>(items.size());
    std::vector<WorkItem> listed(count + 2 * partition.cta_groups, items[0]);
    partition.listed_items = listed.data();
    std::vector<RowPartials> partials(partition.combined_rows(), {0, 0, 1, 0});
    partition.listed_partials = partials.data();
    for (int32_t rank = 0; rank < count; ++rank) partition.list_item(items[rank], rank, count);
    for (int32_t thread = 0; thread < 3; ++thread) partition.end_lists(count, thread, 3);
    expect_exact_cover(drawn, partition, partition.cta_groups);
  }
}

TEST(WorkPartition, FirstTokensBesideAWindowAddOneTile) {
  const int32_t offsets[] = {0, 1};
  const int32_t context = 1 << 20;
  const int32_t first_tokens = 4;
  AttentionProblem problem{.rows = 1, .heads = 1, .batch = {offsets, &context, nullptr, 1, true}};
  problem.keys = {.given = true, .bounded_by_request = true, .cache = {.table_width = context}};
  masks::MaskView& mask = problem.mask;
  mask.rules[0] = {.kind = masks::RuleKind::kCausalWindow, .size = Divisor(1024)};
  mask.rules[1] = {.kind = masks::RuleKind::kPadding, .values = &first_tokens};
  mask.terms[0] = 0b01;
  mask.terms[1] = 0b10;
  mask.rule_count = mask.term_count = 2;
  EXPECT_EQ(GroupKeys(problem, problem.token(0), 1).tiles(64), 17);
}

TEST(WorkPartition, ARehearsalIsOneTileOfTheFirstItem) {
  const WorkPartition partition{
      .rows = {5, 9}, .cta_groups = 2, .tile_keys = 64, .splits = Divisor(3), .row_partials = 3};
  const WorkItem item = partition.first_item(kWarmUpGroup);
  EXPECT_TRUE(item.is_warm_up());
  EXPECT_FALSE(partition.first_item(0).is_warm_up());
  EXPECT_EQ(item.first_row, 5);
  EXPECT_EQ(item.partial, partition.first_item(0).partial);
  EXPECT_EQ(partition.tiles_of(item, 30).size(), 1);
  EXPECT_TRUE(partition.tiles_of(item, 0).empty());
  EXPECT_FALSE(partition.next_item(kWarmUpGroup, item));
}

TEST(WorkPartition, AWindowHasAsFewTilesInALongContextAsInAShortOne) {
  for (const int32_t context : {1000, 1 << 20}) {
    const int32_t offsets[] = {0, 1};
    AttentionProblem problem{.rows = 1, .heads = 1, .batch = {offsets, &context, nullptr, 1, true}};
    problem.keys = {.given = true, .bounded_by_request = true, .cache = {.table_width = context}};
    problem.mask.rules[0] = {.kind = masks::RuleKind::kCausalWindow, .size = Divisor(128)};
    problem.mask.rule_count = 1;
    problem.mask.terms[0] = 1;
    EXPECT_EQ(GroupKeys(problem, problem.token(0), 1).tiles(64), 2);
  }
}

}  // namespace
}  // namespace sparsemla::gpu::attention
