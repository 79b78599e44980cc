#include <gtest/gtest.h>

#include <set>

#include "backends/cuda/index_scores/sm90/columns.h"
#include "backends/cuda/index_scores/swizzle.h"

namespace sparsemla {
namespace {

using gpu::sm90::scores::Columns;

// The column of wgmma's result that accumulator register `index` of a lane holds, as the PTX manual draws it.
int accumulator_column(int quad_lane, int index) { return index / 4 * 8 + quad_lane * 2 + index % 2; }
int accumulator_row(int index) { return index % 4 / 2; }

template <class Layout>
class ScoreColumns : public testing::Test {};

using Layouts = testing::Types<Columns<16, 64>, Columns<16, 128>, Columns<16, 256>, Columns<32, 64>, Columns<32, 128>,
                               Columns<32, 256>, Columns<64, 64>, Columns<64, 128>, Columns<64, 256>, Columns<128, 128>,
                               Columns<128, 256>>;
TYPED_TEST_SUITE(ScoreColumns, Layouts);

TYPED_TEST(ScoreColumns, EachLaneFindsTheHeadsThatItSums) {
  using Layout = TypeParam;
  constexpr int kLaneHeads = Layout::kLaneQuarters * Layout::kQuarterHeads;
  std::set<int> columns;
  for (int lane = 0; lane < gpu::sm90::scores::kQuadLanes; ++lane) {
    for (int slot = 0; slot < Layout::kSlots; ++slot) {
      const int token = Layout::first_token(lane) + slot / kLaneHeads;
      const int head = lane % Layout::kTokenLanes * kLaneHeads + slot % kLaneHeads;
      const int column = gpu::sm90::scores::column_of(token * Layout::kHeads + head, Layout::kCount);
      columns.insert(column);
      for (int key = 0; key < 2; ++key) {
        EXPECT_EQ(accumulator_column(lane, gpu::sm90::scores::register_of(slot, key)), column);
        EXPECT_EQ(accumulator_row(gpu::sm90::scores::register_of(slot, key)), key);
      }
    }
  }
  EXPECT_EQ(static_cast<int>(columns.size()), Layout::kCount);
}

TEST(ScoreRows, SwizzleFoldsAddressBitsSevenToNineIntoFourToSix) {
  for (int plain = 0; plain < 64 * gpu::kScoreRowBytes; plain += gpu::kPieceBytes) {
    const int piece = plain % gpu::kScoreRowBytes / gpu::kPieceBytes;
    EXPECT_EQ(gpu::swizzled_offset(plain / gpu::kScoreRowBytes, piece), plain ^ ((plain >> 3) & 0x70));
  }
}

}  // namespace
}  // namespace sparsemla
