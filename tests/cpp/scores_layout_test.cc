#include <gtest/gtest.h>

#include <set>

#include "backends/cuda/index_scores/sm90/columns.h"
#include "backends/cuda/index_scores/swizzle.h"

namespace sparsemla::gpu::index_scores::sm90 {
namespace {

// The column of wgmma's result that accumulator register `index` of a lane holds, as the PTX manual draws it.
int accumulator_column(int quad_lane, int index) { return index / 4 * 8 + quad_lane * 2 + index % 2; }
int accumulator_row(int index) { return index % 4 / 2; }

template <class Layout>
class ScoreColumns : public testing::Test {};

using Layouts = testing::Types<Columns<16, 64>, Columns<16, 128>, Columns<16, 256>, Columns<32, 64>, Columns<32, 128>,
                               Columns<32, 256>, Columns<64, 64>, Columns<64, 128>, Columns<64, 256>, Columns<128, 128>,
                               Columns<128, 256>, Columns<32, 192>, Columns<64, 192>>;
TYPED_TEST_SUITE(ScoreColumns, Layouts);

TYPED_TEST(ScoreColumns, EachLaneFindsTheHeadsThatItSums) {
  using Layout = TypeParam;
  constexpr int kLaneHeads = Layout::kLaneQuarters * Layout::kQuarterHeads;
  std::set<int> columns;
  for (int lane = 0; lane < kQuadLanes; ++lane) {
    for (int lane_column = 0; lane_column < Layout::kLaneColumns; ++lane_column) {
      const int token = Layout::first_token(lane) + lane_column / kLaneHeads;
      const int head = lane % Layout::kTokenLanes * kLaneHeads + lane_column % kLaneHeads;
      const int column = column_of(Layout::place_of(token * Layout::kHeads + head), Layout::kCount);
      columns.insert(column);
      for (int key = 0; key < 2; ++key) {
        EXPECT_EQ(accumulator_column(lane, register_of(lane_column, key)), column);
        EXPECT_EQ(accumulator_row(register_of(lane_column, key)), key);
      }
    }
  }
  EXPECT_EQ(static_cast<int>(columns.size()), Layout::kCount);
}

TEST(ScoreRows, SwizzleFoldsAddressBitsSevenToNineIntoFourToSix) {
  for (int plain = 0; plain < 64 * kScoreRowBytes; plain += kPieceBytes) {
    const int piece = plain % kScoreRowBytes / kPieceBytes;
    EXPECT_EQ(swizzled_offset(plain / kScoreRowBytes, piece), plain ^ ((plain >> 3) & 0x70));
  }
}

}  // namespace
}  // namespace sparsemla::gpu::index_scores::sm90
