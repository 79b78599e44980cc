// How the kernels for several key heads divide tokens and keys. That is portable code, so it is tested without a GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

#include "backends/cuda/attention/key_heads/partition.h"
#include "backends/cuda/primitives/token_tiles.h"

namespace sparsemla::gpu::attention::key_heads {
namespace {

constexpr int32_t kRows = 200;

int32_t draw(std::mt19937& random, int32_t least, int32_t most) {
  return std::uniform_int_distribution(least, most)(random);
}

// How many tiles hold each row.
std::vector<int> tiles_of_rows(const TokenTiles& tiles, const BatchView& batch) {
  std::vector<int> counts(kRows);
  for (int32_t number = 0; number < tiles.count(batch); ++number) {
    const TokenTile tile = tiles.at(batch, number);
    EXPECT_LE(tile.rows.size(), tiles.tokens.value());
    for (int32_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      EXPECT_TRUE(tiles.rows.contains(row));
      EXPECT_TRUE(BatchView::token_in(tile.request, row).request.valid());
      ++counts.at(row);
    }
  }
  return counts;
}

TEST(TokenTiles, HoldEachRowOfARequestOnceAndKnowWhichTheyMiss) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 1000; ++trial) {
    const bool ascending = trial % 2 == 0;
    std::vector<int32_t> offsets(draw(random, 2, 30));
    for (int32_t& offset : offsets) offset = draw(random, -10, kRows + 10);
    if (trial % 10 < 2) offsets.back() = INT32_MAX;
    if (ascending) std::ranges::sort(offsets);
    const std::vector<int32_t> lengths(offsets.size() - 1);
    const BatchView batch{offsets.data(), lengths.data(), nullptr, static_cast<int32_t>(lengths.size())};
    const TokenTiles tiles{{draw(random, 0, 50), draw(random, 51, kRows)}, Divisor(draw(random, 2, 64))};

    const std::vector<int> counts = tiles_of_rows(tiles, batch);
    for (int32_t row = tiles.rows.begin; row < tiles.rows.end; ++row) {
      const bool has = tiles.has(batch, row);
      ASSERT_TRUE(!has || counts[row] > 0) << trial;
      ASSERT_TRUE(!ascending || (has == batch.token(row).request.valid() && counts[row] == int{has})) << trial;
    }
  }
}

TEST(KeySplits, TakeEachNeededTileOnceAndInOrder) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    const int32_t places = 1 << draw(random, 0, 21);
    const int32_t tile_keys = trial % 3 == 0 ? 32 : 64;
    const Range first{0, draw(random, 0, 1) * draw(random, 0, places / 4)};
    const Range others{draw(random, 0, places), draw(random, 0, places)};
    const SplitRule rule{.fixed = trial % 2 == 0, .wanted = draw(random, 1, 40), .least_tiles = draw(random, 1, 4)};
    const KeyTiles tiles(first.end, others, tile_keys);

    std::vector<int32_t> needed;
    for (int32_t place = 0; place < places; place += tile_keys) {
      const Range tile{place, place + tile_keys};
      if (!tile.intersect(first).empty() || !tile.intersect(others).empty()) needed.push_back(place / tile_keys);
    }
    std::vector<int32_t> taken;
    const int32_t count = rule.split(tiles, tile_keys, 0).count;
    ASSERT_LE(count, rule.most_splits(places)) << trial;
    for (int32_t number = 0; number < count; ++number) {
      const Range steps = rule.split(tiles, tile_keys, number).steps;
      ASSERT_LE(steps.size() * tile_keys, kMaxSplitKeys) << trial;
      for (int32_t step = steps.begin; step < steps.end; ++step) taken.push_back(tiles.at(step));
      if (!rule.fixed || steps.empty()) continue;
      ASSERT_EQ(FixedSplits::split_of(tiles.at(steps.begin) * tile_keys),
                FixedSplits::split_of(taken.back() * tile_keys));
    }
    ASSERT_EQ(taken, needed) << trial;
  }
}

}  // namespace
}  // namespace sparsemla::gpu::attention::key_heads
