#include "formats/formats.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "support/array.h"
#include "support/calls.h"

namespace sparsemla::test {
namespace {

template <class Check>
void for_each_variant(const Check& check) {
  formats::for_each_variant([&](const FormatSpec& spec, const FormatVariant& variant) {
    SCOPED_TRACE(testing::Message() << spec.name << ", rows of " << variant.row_bytes << " bytes");
    check(spec, variant);
  });
}

TEST(Formats, NamesComeBack) {
  for (const FormatSpec& spec : formats::kAll) {
    Format format{};
    EXPECT_OK(parse_format(format_name(spec.format), format));
    EXPECT_EQ(format, spec.format);
  }
}

TEST(Formats, ThePartsOfARowAreAlignedAndDoNotOverlap) {
  for_each_variant([](const FormatSpec& /*spec*/, const FormatVariant& variant) {
    const auto& [quantized, plain, scales, value_width] = variant.layout;
    std::vector<int> owners(variant.row_bytes);
    for (const auto& [offset, bytes] :
         {std::pair{quantized.offset, quantized.bytes()}, std::pair{plain.offset, plain.bytes()},
          std::pair{scales.offset, scales.bytes}}) {
      EXPECT_EQ(offset % 16, 0);
      for (int byte = offset; byte < offset + bytes; ++byte) ASSERT_EQ(++owners.at(byte), 1) << byte;
    }
    EXPECT_EQ(variant.layout.groups() * scales.group_channels, quantized.channels);
    // Heads are moved 16 bytes at a time.
    EXPECT_EQ(variant.layout.width() % 8, 0);
    EXPECT_EQ(value_width % 8, 0);
  });
}

struct NibbleCodec {
  static constexpr int kBits = 4;
};

TEST(Formats, NarrowCodesFillAByteFromTheLowBits) {
  std::byte run[3] = {std::byte{0xFF}, std::byte{0xFF}, std::byte{0xFF}};
  store_code<NibbleCodec>(run, 1, 0x2);
  store_code<NibbleCodec>(run, 0, 0x9);
  store_code<NibbleCodec>(run, 4, 0x0);
  EXPECT_EQ(run[0], std::byte{0x29});
  EXPECT_EQ(run[1], std::byte{0xFF});
  EXPECT_EQ(run[2], std::byte{0xF0});
  EXPECT_EQ(load_code<NibbleCodec>(run, 0), 0x9);
  EXPECT_EQ(load_code<NibbleCodec>(run, 1), 0x2);
  EXPECT_EQ(load_code<NibbleCodec>(run, 5), 0xF);
}

using FormatBytes = BackendTest;

TEST_P(FormatBytes, EveryFormatGivesBackWhatWasAppended) {
  for_each_variant([](const FormatSpec& spec, const FormatVariant& variant) {
    const Layout& layout = variant.layout;
    const DType dtype = layout.quantized.channels > 0 ? DType::kUInt8 : layout.plain.dtype;
    const Array data(dtype, {2, 3, variant.row_bytes / size_of(dtype)});
    const PagedCache cache{.data = data, .format = spec.format, .scale = 1.0F};
    int width = 0;
    ASSERT_OK(cache_width(cache, width));
    ASSERT_EQ(width, layout.width());

    // Small integers times a power of two survive 8 bits. Those up to 3 survive 4 bits, with a scale that is exact.
    const int most = layout.quantized.bits() < 8 ? 3 : 15;
    Floats values(3 * width);
    for (int index = 0; index < 3 * width; ++index)
      values[index] = std::ldexp(static_cast<float>(index * 5 % (2 * most + 1) - most), index / 64 % 4);
    const Array rows(values, {3, width});
    const Array slots(Ints{5, 0, 3});
    const Array out(DType::kFloat32, {3, width});
    ASSERT_OK(run(append, {.cache = cache, .rows = rows, .slots = slots}, GetParam()));
    const Status gathered = run(gather, {.cache = cache, .slots = slots, .out = out}, GetParam());
    // A format may be on reference alone. supports_test.cc lists those that cpu must take.
    if (gathered.code() == StatusCode::kUnsupported && GetParam() != Backend::kReference) return;
    ASSERT_OK(gathered);
    EXPECT_EQ(out.floats(), values);
  });
}

// A dirty page of two rows, as it is expected to be after a row of 3.5 was written to the second.
class ExpectedPage {
 public:
  static constexpr uint8_t kCode = 0x7E;  // 448
  static constexpr float kScale = 0x1p-7F;
  static constexpr uint8_t kE8m0Scale = 120;
  static constexpr uint16_t kBf16 = 0x4060;

  explicit ExpectedPage(int row_bytes) : bytes_(2 * row_bytes, Array::kDirt) {}

  template <class T>
  ExpectedPage& with(int offset, int count, T value) {
    for (int index = 0; index < count; ++index) std::memcpy(&bytes_.at(offset + index * sizeof(T)), &value, sizeof(T));
    return *this;
  }

  void check(Format format, int width, Backend backend) const {
    const Array data(DType::kUInt8, {1, 2, std::ssize(bytes_) / 2});
    const Array row(Floats(width, 3.5F), {1, width});
    const Array slot(Ints{1});
    ASSERT_OK(run(append, {.cache = {data, format}, .rows = row, .slots = slot}, backend));
    EXPECT_EQ(data.bytes(), bytes_) << format_name(format);
  }

 private:
  std::vector<uint8_t> bytes_;
};

TEST_P(FormatBytes, PackedLayouts) {
  using Page = ExpectedPage;
  Page(656)
      .with(656, 512, Page::kCode)
      .with(1168, 4, Page::kScale)
      .with(1184, 64, Page::kBf16)
      .check(Format::kDeepseekV32, 576, GetParam());
  Page(656).with(656, 512, Page::kCode).with(1168, 4, Page::kScale).check(Format::kGlm5Nope, 512, GetParam());
  Page(584)
      .with(576, 448, Page::kCode)
      .with(1024, 64, Page::kBf16)
      .with(1160, 7, Page::kE8m0Scale)
      .check(Format::kDeepseekV4, 512, GetParam());
  Page(132).with(128, 128, Page::kCode).with(260, 1, Page::kScale).check(Format::kIndexFp8, 128, GetParam());
  Page(528).with(528, 512, Page::kCode).with(1040, 16, Page::kE8m0Scale).check(Format::kDeepseekV41, 512, GetParam());
  // 6 times 0.5625, the e4m3 number next to 3.5 / 6; and a tie that goes to 4, times 1.
  Page(288).with(288, 256, uint8_t{0x77}).with(544, 32, uint8_t{0x31}).check(Format::kDeepseekV41Fp4, 512, GetParam());
  Page(68).with(64, 64, uint8_t{0x66}).with(132, 4, uint8_t{127}).check(Format::kIndexFp4, 128, GetParam());
}

INSTANTIATE_TEST_SUITE_P(, FormatBytes, host_backends(), name_of_backend);

}  // namespace
}  // namespace sparsemla::test
