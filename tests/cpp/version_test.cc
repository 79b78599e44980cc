#include <gtest/gtest.h>

#include <string>

#include "sparsemla/sparsemla.h"

#if SPARSEMLA_VERSION < 100
#error "The preprocessor must be able to compare versions."
#endif

TEST(Version, IsThatOfTheCMakePackage) {
  EXPECT_EQ(std::to_string(SPARSEMLA_VERSION / 10000) + "." + std::to_string(SPARSEMLA_VERSION / 100 % 100) + "." +
                std::to_string(SPARSEMLA_VERSION % 100),
            SPARSEMLA_VERSION_TEXT);
}
