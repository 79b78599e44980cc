// Layouts that no format has yet, given straight to the kernel tables: reference computes them, and cpu says why not.
#include <gtest/gtest.h>

#include <cmath>

#include "backends/backend.h"
#include "formats/formats.h"
#include "support/array.h"
#include "support/calls.h"

namespace sparsemla::test {
namespace {

constexpr Layout kSmallHeads = formats::plain_rows(DType::kBFloat16, {.key_width = 24, .value_width = 16}).layout;
constexpr Layout kTwoScales{.quantized = {DType::kFloat8E4M3, 64, 0},
                            .scales = {.type = ScaleType::kFloat32, .group_channels = 32, .offset = 64, .bytes = 8}};

template <class Problem>
Status run_on_reference(const Problem& problem) {
  const Kernel<Problem>& kernel = reference::kernels().find<Problem>();
  EXPECT_EQ(kernel.supports, nullptr);
  return kernel.run(problem, {});
}

// One page, whose rows hold their scales.
CacheView cache_of(const Layout& layout, const Array& page, int32_t rows) {
  const std::span<std::byte> bytes = page.as<std::byte>();
  const int64_t stride = std::ssize(bytes) / rows;
  return {.layout = layout,
          .data = bytes.data(),
          .row_stride = stride,
          .scales = bytes.data() + layout.scales.offset,
          .scale_row_stride = stride,
          .pages = 1,
          .page_size = Divisor(rows)};
}

TEST(Reference, AttendsWithAnyHeadShape) {
  // The second key's last channel, which is rotary, gives it three times the first key's weight.
  Floats rows(24, 1.0F);
  rows.resize(48, 5.0F);
  rows[23] = 0.0F;
  rows[47] = 1.0F;
  Floats query(24, 0.0F);
  query[23] = 1.0F;
  const Array page(rows, {2, 24}, DType::kBFloat16);
  const Array q(query, {24}, DType::kBFloat16);
  const Array slots(Ints{0, 1});
  const Array out(DType::kBFloat16, {16});
  const Array lse(DType::kFloat32, {1});
  ASSERT_OK(run_on_reference(GroupedAttentionProblem{{.q_latent = {q.as<uint16_t>().data()},
                                                      .q_rope = {q.as<uint16_t>().data() + 16},
                                                      .rows = 1,
                                                      .heads = 1,
                                                      .width = 24,
                                                      .keys = {.given = true,
                                                               .sparse = true,
                                                               .physical = true,
                                                               .cache = cache_of(kSmallHeads, page, 2),
                                                               .indices = {slots.as<int32_t>().data()},
                                                               .columns = 2},
                                                      .scale = std::log(3.0F),
                                                      .out = {out.as<uint16_t>().data()},
                                                      .lse = {lse.as<float>().data()}}}));
  EXPECT_EQ(out.floats(), Floats(16, (1.0F + 3 * 5.0F) / 4));
  EXPECT_FLOAT_EQ(lse.floats()[0], std::log(4.0F));
}

TEST(Reference, MergesAnyValueWidth) {
  const Array outs(Floats{1, 2, 3, 5, 6, 7}, {2, 3});
  const Array lses(Floats{0, 0}, {2});
  const Array out(DType::kFloat32, {3});
  const Array lse(DType::kFloat32, {1});
  ASSERT_OK(run_on_reference(
      MergeAttentionProblem{.outs = {.data = outs.as<std::byte>().data(), .strides = {3 * sizeof(float)}},
                            .lses = {lses.as<float>().data(), 1},
                            .parts = 2,
                            .rows = 1,
                            .heads = 1,
                            .value_width = 3,
                            .out = {out.as<std::byte>().data()},
                            .lse = {lse.as<float>().data()}}));
  EXPECT_EQ(out.floats(), (Floats{3, 4, 5}));
}

TEST(Reference, ScoresKeysWithSeveralScales) {
  Floats key(32, 1.0F);
  key.resize(64, 64.0F);
  const Array values(key, {64});
  const Array page(DType::kUInt8, {72});
  const Array zero(Ints{0});
  const Array row_offsets(Ints{0, 1});
  CacheView cache = cache_of(kTwoScales, page, 1);
  cache.page_table = zero.as<int32_t>().data();
  cache.table_width = 1;
  BatchView batch;
  batch.row_offsets = row_offsets.as<int32_t>().data();
  batch.cache_lengths = zero.as<int32_t>().data();
  batch.requests = 1;
  ASSERT_OK(run_on_reference(
      AppendProblem{.cache = cache, .values = {values.as<std::byte>().data()}, .rows = 1, .batch = batch}));

  const Array q(Floats(64, 1.0F), {64}, DType::kFloat8E4M3);
  const float weight = 1.0F;
  float score = 0.0F;
  ASSERT_OK(run_on_reference(IndexScoresProblem{
      {.q = {q.as<uint8_t>().data()}, .weights = {&weight}, .rows = 1, .heads = 1, .cache = cache, .batch = batch},
      {&score}}));
  EXPECT_EQ(score, 32 * 1.0F + 32 * 64.0F);
}

#ifdef SPARSEMLA_WITH_CPU

// Empty if the cpu back end takes the problem.
template <class Problem>
std::string cpu_refusal(const Problem& problem) {
  const Status status = cpu::kernels().find<Problem>().supports(problem);
  EXPECT_TRUE(status.ok() || status.code() == StatusCode::kUnsupported);
  return status.message();
}

GroupedAttentionProblem attention_over(const Layout& keys, const Layout& extra = {}) {
  GroupedAttentionProblem problem;
  problem.keys.cache.layout = keys;
  problem.extra.cache.layout = extra;
  return problem;
}

TEST(CpuSupports, TheFormatsThatItIsTunedFor) {
  for (const FormatSpec& spec :
       {formats::kBf16, formats::kFp16, formats::kFp8, formats::kDeepseekV32, formats::kGlm5Nope, formats::kDeepseekV4,
        formats::kIndexFp8, formats::kDeepseekV41, formats::kDeepseekV41Fp4, formats::kIndexFp4}) {
    for (const auto& [row_bytes, layout] : spec.variants) {
      if (row_bytes == 0) continue;
      SCOPED_TRACE(spec.name);
      EXPECT_EQ(cpu_refusal(GatherProblem{{layout}}), "");
      if (spec.role == CacheRole::kAttention) {
        EXPECT_EQ(cpu_refusal(attention_over(layout, layout)), "");
      } else {
        EXPECT_EQ(cpu_refusal(IndexScoresProblem{{.cache = {layout}}}), "");
        EXPECT_EQ(cpu_refusal(SelectProblem{{.cache = {layout}}}), "");
      }
    }
  }
}

TEST(CpuSupports, NoOtherHeadShape) {
  EXPECT_EQ(cpu_refusal(attention_over(kSmallHeads)),
            "keys have width 24 and values 16, but it needs keys of at most 576 and values of 512");
  EXPECT_EQ(cpu_refusal(attention_over(formats::fp8_rows({.key_width = 640, .value_width = 512}).layout)),
            "keys have width 640 and values 512, but it needs keys of at most 576 and values of 512");
}

TEST(CpuSupports, NoOtherElementType) {
  Layout unknown = formats::kDeepseekV32Layout;
  unknown.quantized.dtype = DType::kUInt8;
  for (const std::string& reason : {cpu_refusal(GatherProblem{{unknown}}), cpu_refusal(attention_over(unknown)),
                                    cpu_refusal(attention_over(formats::kDeepseekV32Layout, unknown))}) {
    EXPECT_TRUE(reason.starts_with("it cannot decode elements of type ")) << reason;
  }
}

TEST(CpuSupports, NoOtherIndexKeys) {
  for (const Layout& layout : {kTwoScales, formats::plain_rows(DType::kFloat16, {128}).layout}) {
    const std::string reason = "it scores only bf16 keys, index_fp4 keys, and e4m3 keys that have one scale each";
    EXPECT_EQ(cpu_refusal(IndexScoresProblem{{.cache = {layout}}}), reason);
    EXPECT_EQ(cpu_refusal(SelectProblem{{.cache = {layout}}}), reason);
  }
  EXPECT_EQ(cpu_refusal(SelectProblem{{.cache = {formats::index_rows(48).layout}}}),
            "index keys have width 48, but it needs a multiple of 32");
}

#endif

}  // namespace
}  // namespace sparsemla::test
