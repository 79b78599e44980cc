#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <random>
#include <vector>

#include "backends/cuda/index_scores/schedule.h"

namespace sparsemla::gpu::index_scores {
namespace {

constexpr int kCtas = 132;
constexpr ScoreCosts kCosts{.row = 64, .load = 200};

struct Case {
  std::vector<int32_t> offsets{0};
  std::vector<int32_t> lengths;
  std::vector<int32_t> starts;
  std::vector<int32_t> ends;
  int32_t capacity = 1 << 20;
  int32_t kpool = 1;
  bool causal = true;
  bool lengths_include_new = false;

  void add(int32_t rows, int32_t cached) {
    offsets.push_back(offsets.back() + rows);
    lengths.push_back(cached);
  }

  ScoringView view() const {
    ScoringView scoring;
    scoring.rows = offsets.back();
    scoring.cache.table_width = capacity;
    scoring.batch = {offsets.data(), lengths.data(), nullptr, static_cast<int32_t>(lengths.size()),
                     lengths_include_new};
    scoring.kpool = Divisor(kpool);
    scoring.causal = causal;
    scoring.bounds = {starts.empty() ? nullptr : starts.data(), ends.empty() ? nullptr : ends.data()};
    return scoring;
  }
};

std::vector<std::vector<ScoreItem>> items_by_cta(const ScoringView& scoring, const ScoreSchedule& schedule, int ctas) {
  const auto cost_of = [&](int32_t index) { return schedule.cost(scoring, scoring.batch.request(index)); };
  int64_t total = 0;
  for (int32_t index = 0; index < scoring.batch.requests; ++index) total += cost_of(index);
  std::vector<std::vector<ScoreItem>> items(ctas);
  for (int cta = 0; cta < ctas; ++cta) {
    ScoreShare share = schedule.share_of_cta(total, cta, ctas);
    // CTAs that take the short way to their first item must agree with neighbours that do not.
    if (cta % 2 == 1 && share.begin < total) {
      int64_t whole = cost_of(0);
      for (; whole <= share.begin; whole = cost_of(share.first_request)) {
        share = {share.first_request + 1, share.begin - whole, share.end - whole};
      }
      const ScoreItem first =
          schedule.take_first_item(scoring, scoring.batch.request(share.first_request), whole, share);
      if (!first.tiles.empty()) items[cta].push_back(first);
    }
    schedule.for_each_item(scoring, share, [&](const ScoreItem& item) {
      items[cta].push_back(item);
      return true;
    });
  }
  return items;
}

// The tiles of the busiest CTA over those of the average one.
double imbalance(const Case& batch) {
  const ScoringView scoring = batch.view();
  int64_t most = 0;
  int64_t total = 0;
  for (const auto& items : items_by_cta(scoring, ScoreSchedule({0, scoring.rows}, 8, kCosts), kCtas)) {
    int64_t tiles = 0;
    for (const ScoreItem& item : items) tiles += item.tiles.size();
    most = std::max(most, tiles);
    total += tiles;
  }
  return static_cast<double>(most) * kCtas / static_cast<double>(total);
}

int32_t between(std::mt19937& random, int32_t low, int32_t high) {
  return std::uniform_int_distribution<int32_t>(low, high)(random);
}

Case random_case(std::mt19937& random) {
  Case batch;
  batch.capacity = between(random, 1, 3) == 1 ? between(random, 1, 3000) : INT32_MAX;
  batch.kpool = between(random, 1, 4);
  batch.causal = between(random, 0, 3) > 0;
  batch.lengths_include_new = between(random, 0, 1) == 1;
  for (int requests = between(random, 1, 12); requests > 0; --requests) {
    batch.add(between(random, 0, 1 << between(random, 0, 8)), between(random, -1, 1 << between(random, 0, 30)));
  }
  for (auto* bounds : {&batch.starts, &batch.ends}) {
    if (between(random, 0, 2) > 0) continue;
    for (int32_t row = 0; row < batch.offsets.back(); ++row) bounds->push_back(between(random, -50, 5000));
  }
  return batch;
}

void expect_covered_once(std::vector<Range> tiles, Range candidates) {
  std::sort(tiles.begin(), tiles.end(), [](Range a, Range b) { return a.begin < b.begin; });
  for (size_t next = 1; next < tiles.size(); ++next) EXPECT_EQ(tiles[next - 1].end, tiles[next].begin);
  if (candidates.empty()) return;
  ASSERT_FALSE(tiles.empty());
  EXPECT_LE(tiles.front().begin, candidates.begin / kScoreTile);
  EXPECT_GT(tiles.back().end, (candidates.end - 1) / kScoreTile);
}

TEST(ScoreSchedule, CoversEveryCandidateOnce) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    SCOPED_TRACE(trial);
    const Case batch = random_case(random);
    const ScoringView scoring = batch.view();
    const Range rows{between(random, 0, scoring.rows / 4), scoring.rows - between(random, 0, scoring.rows / 4)};
    const int32_t group_rows = between(random, 1, 32);
    std::map<int32_t, std::vector<Range>> tiles_by_row;
    ScoreCosts costs = kCosts;
    costs.query_switch = between(random, 0, 1000);
    costs.head_start = between(random, 0, 1 << between(random, 0, 20));
    const ScoreSchedule schedule(rows, group_rows, costs);
    for (const auto& items : items_by_cta(scoring, schedule, between(random, 1, 300))) {
      for (const ScoreItem& item : items) {
        ASSERT_TRUE(rows.covers(item.rows));
        ASSERT_LE(item.rows.size(), group_rows);
        ASSERT_EQ(item.request.index, scoring.batch.token(item.rows.begin).request.index);
        ASSERT_EQ(item.request.index, scoring.batch.token(item.rows.end - 1).request.index);
        for (int32_t row = item.rows.begin; row < item.rows.end; ++row) tiles_by_row[row].push_back(item.tiles);
      }
    }
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      expect_covered_once(tiles_by_row[row], scoring.candidates(scoring.batch.token(row)));
    }
  }
}

TEST(ScoreSchedule, StaysInsideTheTensorsOnWrongValues) {
  const std::vector<int32_t> values{INT32_MIN, -1, 0, 3, 17, 40, 1000, INT32_MAX - 1, INT32_MAX};
  std::mt19937 random(2);
  const auto any = [&] { return values[random() % values.size()]; };
  int items_seen = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const Case batch{.offsets = {any(), any(), any(), any()},
                     .lengths = {any(), any(), any()},
                     .starts = {},
                     .ends = {},
                     .capacity = 640,
                     .lengths_include_new = trial % 2 == 0};
    for (const auto& items : items_by_cta(batch.view(), ScoreSchedule({0, 20}, 8, kCosts), 7)) {
      for (const ScoreItem& item : items) {
        ++items_seen;
        ASSERT_TRUE((Range{0, 20}.covers(item.rows)));
        ASSERT_TRUE((Range{0, 10}.covers(item.tiles)));
        ASSERT_TRUE((Range{0, 3}.contains(item.request.index)));
      }
    }
  }
  EXPECT_GT(items_seen, 0);
}

TEST(ScoreSchedule, SpreadsOneLongRequestAmongShortOnes) {
  Case batch;
  for (int request = 0; request < 64; ++request) batch.add(1, request == 20 ? 1000000 : 4096);
  EXPECT_LT(imbalance(batch), 1.03);
}

TEST(ScoreSchedule, GivesTheLastCtaTheHeadStartLessThanTheFirst) {
  Case batch;
  batch.add(1, 1000000);
  ScoreCosts costs = kCosts;
  costs.head_start = 20 * costs.load;
  const auto items = items_by_cta(batch.view(), ScoreSchedule({0, 1}, 8, costs), kCtas);
  EXPECT_NEAR(items.front().at(0).tiles.size() - items.back().at(0).tiles.size(), 20, 2);
}

TEST(ScoreSchedule, SpreadsTheTriangleOfAFirstChunk) {
  Case batch;
  batch.add(8192, 0);
  EXPECT_LT(imbalance(batch), 1.03);
}

}  // namespace
}  // namespace sparsemla::gpu::index_scores
