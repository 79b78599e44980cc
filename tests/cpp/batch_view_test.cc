#include "core/batch_view.h"

#include <gtest/gtest.h>

#include "core/pools.h"
#include "support/array.h"

namespace sparsemla::test {
namespace {

constexpr int32_t kPadding = -1;

BatchView view_of(const Ints& offsets, const Ints& lengths, bool include_new) {
  return {offsets.data(), lengths.data(), nullptr, static_cast<int32_t>(lengths.size()), include_new};
}

Ints positions_of(const Ints& offsets, const Ints& lengths, bool include_new, int32_t rows) {
  Ints positions;
  for (int32_t row = 0; row < rows; ++row) {
    const Token token = view_of(offsets, lengths, include_new).token(row);
    positions.push_back(token.is_padding() ? kPadding : token.position());
  }
  return positions;
}

TEST(BatchView, PositionsUnderBothLengthConventions) {
  EXPECT_EQ(positions_of({0, 1, 1, 4}, {7, 9, 0}, false, 5), (Ints{7, 0, 1, 2, kPadding}));
  EXPECT_EQ(positions_of({0, 1, 1, 4}, {8, 9, 3}, true, 5), (Ints{7, 0, 1, 2, kPadding}));
}

TEST(BatchView, PaddingRows) {
  EXPECT_EQ(positions_of({0}, {}, false, 1), (Ints{kPadding}));
  EXPECT_EQ(positions_of({0, 2, 3}, {-1, 4}, false, 3), (Ints{kPadding, kPadding, 4}));
  EXPECT_EQ(positions_of({0, 1, 4}, {0, 2}, true, 4), (Ints{kPadding, kPadding, 0, 1}));
  EXPECT_EQ(positions_of({0, 2}, {INT32_MAX - 1}, false, 2), (Ints{kPadding, kPadding}));
}

void expect_safe(const BatchView& batch, int32_t row, int32_t rows) {
  const Token token = batch.token(row);
  if (token.is_padding()) return;
  const Request& request = token.request;
  ASSERT_LT(request.index, batch.requests);
  EXPECT_EQ(token.row(), row);
  EXPECT_EQ(request.first_row, batch.row_offsets[request.index]);
  EXPECT_LT(row, batch.row_offsets[request.index + 1]);
  EXPECT_LE(int64_t{request.cached} + request.new_tokens, INT32_MAX);
  EXPECT_LE(token.visible(), request.length());
  const Range fresh = new_positions(request, rows);
  EXPECT_TRUE(fresh.contains(token.position()));
  EXPECT_LE(int64_t{request.first_row} + fresh.end - request.cached, rows);
}

TEST(BatchView, HostileValuesGivePaddingOrAConsistentToken) {
  Random random(2);
  for (int trial = 0; trial < 5000 && !HasFailure(); ++trial) {
    Ints lengths(uniform(random, 0, 6));
    Ints offsets(lengths.size() + 1);
    for (int32_t& length : lengths) length = hostile_value(random);
    for (int32_t& offset : offsets) offset = hostile_value(random);
    for (int32_t row = 0; row < 16; ++row) expect_safe(view_of(offsets, lengths, trial % 2 == 0), row, 16);
  }
}

}  // namespace
}  // namespace sparsemla::test
