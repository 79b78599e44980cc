#include "core/philox.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>

namespace sparsemla {
namespace {

using Words = std::array<uint32_t, 4>;

Words words_of(PhiloxWords words) { return {words.x, words.y, words.z, words.w}; }

// The known-answer vectors that Random123 publishes for philox4x32 with 10 rounds.
TEST(Philox, PublishedVectors) {
  EXPECT_EQ(words_of(philox({0, 0, 0, 0}, 0)), (Words{0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8}));
  EXPECT_EQ(words_of(philox({~0U, ~0U, ~0U, ~0U}, ~uint64_t{0})),
            (Words{0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD}));
  EXPECT_EQ(words_of(philox({0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344}, 0x299F31D0'A4093822)),
            (Words{0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1}));
}

TEST(Philox, UniformDraws) {
  EXPECT_NEAR(std::ldexp(uniform_31_bits(0, 0, 0, 0), -31), 0.798093, 1e-6);
  EXPECT_NEAR(std::ldexp(uniform_31_bits(42, 0, 0, 0), -31), 0.225920, 1e-6);
  EXPECT_EQ(uniform_31_bits(9, 0x00000002'00000001, 3, 4), philox({1, 2, 3, 4}, 9).x & 0x7FFFFFFF);
}

}  // namespace
}  // namespace sparsemla
