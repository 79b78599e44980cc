#include "core/divisor.h"

#include <gtest/gtest.h>

#include "support/array.h"

namespace sparsemla::test {
namespace {

// A multiplier's error grows with the dividend, and shows first on either side of the last multiple.
void expect_exact(int32_t value, Random& random) {
  const Divisor divisor(value);
  const int32_t last_multiple = INT32_MAX / value * value;
  for (const int32_t n :
       {0, value - 1, value, last_multiple - 1, last_multiple, INT32_MAX, uniform(random, 0, INT32_MAX)}) {
    ASSERT_EQ(divisor.quotient(n), n / value) << n << " / " << value;
    ASSERT_EQ(divisor.remainder(n), n % value) << n << " % " << value;
  }
}

TEST(Divisor, MatchesDivision) {
  Random random(1);
  for (int32_t value = 1; value <= 5000; ++value) expect_exact(value, random);
  for (int bits = 2; bits <= 30; ++bits) {
    for (const int32_t step : {-1, 0, 1}) expect_exact((1 << bits) + step, random);
  }
  for (int trial = 0; trial < 5000; ++trial) expect_exact(uniform(random, 1, INT32_MAX), random);
  expect_exact(INT32_MAX, random);
}

TEST(Divisor, IsOneByDefault) {
  EXPECT_EQ(Divisor().quotient(INT32_MAX), INT32_MAX);
  EXPECT_EQ(Divisor().remainder(INT32_MAX), 0);
}

}  // namespace
}  // namespace sparsemla::test
