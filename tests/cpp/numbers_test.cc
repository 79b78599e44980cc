#include "core/numbers.h"

#include <gtest/gtest.h>

#include <cmath>
#include <ostream>

#include "formats/scale_rule.h"

namespace sparsemla {
namespace {

struct NumberFormat {
  const char* name;
  DType dtype;
  int mantissa_bits;
  int bias;
  uint32_t largest;   // The code of the largest finite value.
  uint32_t overflow;  // The code of anything larger.
  uint32_t sign;

  // By the definition of a binary floating-point number, continued past the largest code.
  double magnitude(uint32_t code) const {
    const int exponent = static_cast<int>(code >> mantissa_bits);
    const double fraction = std::ldexp(code % (1U << mantissa_bits), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  }

  float decode(uint32_t code) const {
    if (dtype == DType::kFloat8E4M3) return e4m3_to_float(static_cast<uint8_t>(code));
    return (dtype == DType::kBFloat16 ? bf16_to_float : fp16_to_float)(static_cast<uint16_t>(code));
  }

  uint32_t encode(float value) const {
    if (dtype == DType::kFloat8E4M3) return float_to_e4m3(value);
    return (dtype == DType::kBFloat16 ? float_to_bf16 : float_to_fp16)(value);
  }

  friend std::ostream& operator<<(std::ostream& out, const NumberFormat& format) { return out << format.name; }
};

using Numbers = testing::TestWithParam<NumberFormat>;

TEST_P(Numbers, EveryFiniteCodeHasItsValueAndComesBack) {
  const NumberFormat& format = GetParam();
  for (uint32_t code = 0; code <= format.largest; ++code) {
    ASSERT_EQ(format.decode(code), format.magnitude(code)) << code;
    ASSERT_EQ(format.decode(code | format.sign), -format.magnitude(code)) << code;
    ASSERT_EQ(format.encode(format.decode(code)), code);
    ASSERT_EQ(format.encode(format.decode(code | format.sign)), code | format.sign);
  }
}

TEST_P(Numbers, EveryMidpointRoundsToEvenAndItsNeighboursToNearest) {
  const NumberFormat& format = GetParam();
  for (uint32_t below = 0; below <= format.largest; ++below) {
    const uint32_t above = below == format.largest ? format.overflow : below + 1;
    const auto midpoint = static_cast<float>((format.magnitude(below) + format.magnitude(below + 1)) / 2);
    ASSERT_EQ(format.encode(std::nextafter(midpoint, 0.0F)), below);
    ASSERT_EQ(format.encode(midpoint), below % 2 == 0 ? below : above);
    ASSERT_EQ(format.encode(std::nextafter(midpoint, kInfinity)), above);
    ASSERT_EQ(format.encode(-midpoint), format.encode(midpoint) | format.sign);
  }
}

TEST_P(Numbers, CodesPastTheLargestAreNotFinite) {
  const NumberFormat& format = GetParam();
  for (uint32_t code = format.largest + 1; code < format.sign; ++code) {
    ASSERT_EQ(std::isinf(format.decode(code)), code == format.overflow) << code;
    ASSERT_EQ(std::isnan(format.decode(code)), code != format.overflow) << code;
  }
}

TEST_P(Numbers, TheEndsOfFloat32) {
  const NumberFormat& format = GetParam();
  EXPECT_EQ(format.encode(kInfinity), format.overflow);
  EXPECT_EQ(format.encode(-3.4e38F), format.overflow | format.sign);
  EXPECT_EQ(format.encode(-1e-45F), format.sign);
  for (const uint32_t nan : {0x7F800001U, 0x7FC00000U, 0xFFFFFFFFU}) {
    EXPECT_EQ(format.encode(bits_as<float>(nan)), format.sign - 1);
  }
}

INSTANTIATE_TEST_SUITE_P(, Numbers,
                         testing::Values(NumberFormat{"e4m3", DType::kFloat8E4M3, 3, 7, 0x7E, 0x7E, 0x80},
                                         NumberFormat{"fp16", DType::kFloat16, 10, 15, 0x7BFF, 0x7C00, 0x8000},
                                         NumberFormat{"bf16", DType::kBFloat16, 7, 127, 0x7F7F, 0x7F80, 0x8000}),
                         testing::PrintToStringParamName());

TEST(E2m1, RoundsToNearestEvenAndSaturates) {
  constexpr float kMagnitudes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  for (uint8_t code = 0; code < 8; ++code) {
    EXPECT_EQ(e2m1_to_float(code), kMagnitudes[code]);
    EXPECT_EQ(e2m1_to_float(code | 8), -kMagnitudes[code]);
    EXPECT_EQ(float_to_e2m1(-kMagnitudes[code]), code | 8);
    if (code == 7) continue;
    const float midpoint = (kMagnitudes[code] + kMagnitudes[code + 1]) / 2;
    EXPECT_EQ(float_to_e2m1(std::nextafter(midpoint, 0.0F)), code);
    EXPECT_EQ(float_to_e2m1(midpoint), code + code % 2);
    EXPECT_EQ(float_to_e2m1(std::nextafter(midpoint, kInfinity)), code + 1);
  }
  EXPECT_EQ(float_to_e2m1(7.0F), 7);
  EXPECT_EQ(float_to_e2m1(-kInfinity), 15);
  EXPECT_EQ(float_to_e2m1(-kNaN), 0);
}

TEST(E8m0, IsAPowerOfTwo) {
  for (int code = 0; code < 255; ++code) ASSERT_EQ(e8m0_to_float(code), std::ldexp(1.0, code - 127));
  for (int code = 1; code < 255; ++code) ASSERT_EQ(float_to_e8m0(e8m0_to_float(code)), code);
}

TEST(ScaleRule, Pow2RoundsUpAndAmaxDoesNot) {
  EXPECT_EQ(group_scale_for(448.0F, ScaleRule::kPow2), 1.0F);
  EXPECT_EQ(group_scale_for(448.0001F, ScaleRule::kPow2), 2.0F);
  EXPECT_EQ(group_scale_for(672.0F, ScaleRule::kAmax), 1.5F);
  EXPECT_EQ(group_scale_for(0.0F, ScaleRule::kAmax), 1e-4F / 448.0F);
  EXPECT_EQ(group_scale_for(0.0F, ScaleRule::kPow2), 0x1p-22F);
}

}  // namespace
}  // namespace sparsemla
