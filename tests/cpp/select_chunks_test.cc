#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "backends/cuda/top_k/chunks.h"

namespace sparsemla::gpu::top_k {
namespace {

constexpr int32_t kCapacity = 1 << 20;
constexpr ScoreSpace kSpace{.floats = 63 << 20, .most_unscored = 2048, .most_without_maxima = 32768};

class Requests {
 public:
  void add(int32_t rows, int32_t length) {
    offsets_.push_back(offsets_.back() + rows);
    lengths_.push_back(length);
  }

  ScoringView scoring() const {
    return {.rows = offsets_.back(),
            .cache = {.table_width = kCapacity},
            .batch = {offsets_.data(), lengths_.data(), nullptr, static_cast<int32_t>(lengths_.size()), true}};
  }

 private:
  std::vector<int32_t> offsets_{0};
  std::vector<int32_t> lengths_;
};

ChunkSeries series_of(const ScoringView& scoring) {
  return {{0, scoring.rows}, ScoreSpace::whole_passes(kSpace.floats / kSpace.row_floats(kCapacity)), 264};
}

std::vector<ChunkShape> chunks_of(const ScoringView& scoring) {
  const auto largest = [&](const auto& value) {
    int32_t most = 0;
    for (int32_t index = 0; index < scoring.batch.requests; ++index)
      most = std::max(most, value(scoring.batch.request(index)));
    return most;
  };
  std::vector<ChunkShape> chunks;
  const ChunkSeries series = series_of(scoring);
  for (Range rest = series.rows; !rest.empty(); rest.begin = chunks.back().rows.end)
    chunks.push_back(kSpace.first_chunk(scoring, rest, series.most_rows(static_cast<int32_t>(chunks.size())), largest));
  return chunks;
}

TEST(SelectChunks, FitTheWorkspaceAndTheLaunches) {
  std::mt19937 random(1);
  const auto up_to = [&](uint32_t bits) { return static_cast<int32_t>(random() % (1U << random() % (bits + 1))); };
  for (int trial = 0; trial < 300; ++trial) {
    SCOPED_TRACE(trial);
    Requests requests;
    for (int count = 1 + up_to(6); count > 0; --count) requests.add(up_to(11), up_to(24));
    const ScoringView scoring = requests.scoring();
    const std::vector<ChunkShape> chunks = chunks_of(scoring);
    ASSERT_LE(static_cast<int32_t>(chunks.size()), series_of(scoring).launches());
    int32_t launch = 0;
    for (const ChunkShape& chunk : chunks) {
      EXPECT_LE(chunk.rows.size(), series_of(scoring).most_rows(launch++));
      EXPECT_LE(int64_t{chunk.rows.size()} * kSpace.row_floats(chunk.columns), kSpace.floats);
      for (int32_t row = chunk.rows.begin; row < chunk.rows.end; ++row)
        ASSERT_LE(scoring.candidates(scoring.batch.token(row)).end, std::max(chunk.columns, kSpace.most_unscored));
    }
  }
}

TEST(SelectChunks, FollowTheLengthsAndNotTheCapacity) {
  Requests requests;
  requests.add(2048, 8192);
  EXPECT_EQ(chunks_of(requests.scoring()).size(), 1U);
  requests.add(1, kCapacity);
  EXPECT_EQ(chunks_of(requests.scoring()).size(), 2U);
}

}  // namespace
}  // namespace sparsemla::gpu::top_k
