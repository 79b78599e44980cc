// Small cases with known answers, through the C++ API. The conformance suite has the broad coverage.
#include <gtest/gtest.h>

#include <cmath>

#include "core/portable.h"
#include "support/layer.h"

namespace sparsemla::test {
namespace {

using Operations = BackendTest;

TEST_P(Operations, TopKKeepsRowKResultsAndTheLowestOfEqualColumns) {
  const Array x(Floats{1, 3, 2, 3, 0}, {1, 5});
  const Array row_k(Ints{2});
  const Array values(DType::kFloat32, {1, 4});
  const Array indices(DType::kInt32, {1, 4});
  ASSERT_OK(run(top_k, {.x = x, .k = 4, .row_k = row_k, .out_values = values, .out_indices = indices}, GetParam()));
  EXPECT_EQ(values.floats(), (Floats{3, 3, -kInfinity, -kInfinity}));
  EXPECT_EQ(indices.ints(), (Ints{1, 3, -1, -1}));
}

TEST_P(Operations, TopKHonoursAnyStrideOnLeadingAxes) {
  const Array storage(Ints{0, 1, 3, 2, 4, 5, 7, 6, 8, 9, 11, 10}, {3, 1, 2, 2});
  Tensor x = storage;  // Transposed, and then reversed along the new first axis.
  x.data = &storage.as<int32_t>()[2];
  x.shape = {2, 1, 3, 2};
  x.strides = {-2, 77, 4, 1};
  const Array values(DType::kInt32, {2, 1, 3, 1});
  const Array indices(DType::kInt32, {2, 1, 3, 1});
  ASSERT_OK(run(top_k, {.x = x, .k = 1, .out_values = values, .out_indices = indices}, GetParam()));
  EXPECT_EQ(values.ints(), (Ints{3, 7, 11, 1, 5, 9}));
  EXPECT_EQ(indices.ints(), (Ints{0, 0, 0, 1, 1, 1}));
}

TEST_P(Operations, ExpandPoolsInBothLayouts) {
  const Array ids(Ints{1, 0, -1}, {1, 3});
  const Array offsets(Ints{0, 1});
  const Array lengths(Ints{9});
  const Array out(DType::kInt32, {1, 15});
  ExpandPoolsArgs args{
      .pool_ids = ids, .batch = {offsets, lengths}, .kpool = 4, .always_select_tail = true, .out = out};
  ASSERT_OK(run(expand_pools, args, GetParam()));
  EXPECT_EQ(out.ints(), (Ints{4, 5, 6, 7, 0, 1, 2, 3, -1, -1, -1, -1, 8, 9, -1}));
  args.packed = true;
  ASSERT_OK(run(expand_pools, args, GetParam()));
  EXPECT_EQ(out.ints(), (Ints{4, 5, 6, 7, 0, 1, 2, 3, 8, 9, -1, -1, -1, -1, -1}));
}

TEST_P(Operations, SampleWithPerRowSeeds) {
  const Array logits(Floats{1, 3, 2, 3, 0, 1, 3, 2, 3, 0, 1, 3, 2, 3, 0, NAN, NAN, NAN, NAN, -kInfinity}, {4, 5});
  const Array top_p(Floats{0.8F, 0.8F, 0.9F, 0.9F}, {4});
  const uint64_t seeds[] = {0, 42, 2, 2};
  const Array tokens(DType::kInt32, {4});
  const Array valid(DType::kBool, {4});
  const SampleArgs args{.logits = logits,
                        .top_k = {4},
                        .top_p = {.values = top_p},
                        .min_p = {0.2F},
                        .seed = {.values = Tensor::contiguous(seeds, DType::kInt64, {4})},
                        .out_tokens = tokens,
                        .out_valid = valid};
  ASSERT_OK(run(sample, args, GetParam()));
  EXPECT_EQ(tokens.ints(), (Ints{3, 1, 2, 0}));
  EXPECT_EQ(valid.bytes(), (std::vector<uint8_t>{1, 1, 1, 0}));
}

TEST_P(Operations, AttentionCountsARepeatedKeyTwiceAndGivesTheSinkItsShare) {
  Floats keys(512, 1.0F);
  keys.resize(1024, 6.0F);
  const Array data(keys, {1, 2, 512}, DType::kBFloat16);
  const Array q(Floats(1024, 0.0F), {2, 1, 512}, DType::kBFloat16);
  const Array slots(Ints{0, -1, 1, 0, 2, -1, -1, -1}, {2, 4});
  const Array sinks(Floats{0.0F}, {1});
  const Array out(DType::kBFloat16, {2, 1, 512});
  const Array lse(DType::kFloat32, {2, 1});
  const Keys chosen{.cache = {data, Format::kBf16}, .indices = slots, .physical = true};
  ASSERT_OK(
      run(attention, {.q = q, .keys = chosen, .scale = 1.0F, .sinks = sinks, .out = out, .lse = lse}, GetParam()));

  Floats expected(512, (1.0F + 6.0F + 1.0F) / 4);
  expected.resize(1024, 0.0F);
  EXPECT_EQ(out.floats(), expected);
  EXPECT_NEAR(lse.floats()[0], std::log(3.0), 1e-6);
  EXPECT_EQ(lse.floats()[1], -kInfinity);
}

TEST_P(Operations, SelectIsTopKOfTheScoresThenExpansion) {
  const Layer layer;
  SelectArgs fused = layer.select();
  fused.slots_in = {};
  ASSERT_OK(run(select, fused, GetParam()));
  const Ints positions = layer.positions.ints();
  const auto score_bits = layer.best_values.bytes();

  const TopKArgs best{.x = layer.scores,
                      .k = Layer::kChosen,
                      .order = TopKOrder::kIndex,
                      .out_values = layer.best_values,
                      .out_indices = layer.indices};
  ExpandPoolsArgs expansion = layer.expand_pools();
  expansion.packed = true;
  ASSERT_OK(run(index_scores, layer.index_scores(), GetParam()));
  ASSERT_OK(run(top_k, best, GetParam()));
  ASSERT_OK(run(expand_pools, expansion, GetParam()));
  EXPECT_EQ(layer.positions.ints(), positions);
  EXPECT_EQ(layer.best_values.bytes(), score_bits);
  EXPECT_EQ(layer.lengths.ints()[0], Layer::kExpanded);
}

TEST_P(Operations, ACallWithoutRowsNeedsNoMemory) {
  const Tensor none = Tensor::contiguous(nullptr, DType::kFloat32, {0, 5});
  const Tensor no_indices = Tensor::contiguous(nullptr, DType::kInt32, {0, 5});
  EXPECT_OK(top_k({.x = none, .k = 5, .out_values = none, .out_indices = no_indices}, {GetParam()}));
}

TEST_P(Operations, WorkspaceSizeLooksAtShapesAlone) {
  const Layer layer;
  SelectArgs args = layer.select();
  args.query.q.data = args.query.batch.row_offsets.data = args.query.cache.data.data = args.out.indices.data = nullptr;
  size_t bytes = 1;
  ASSERT_OK(workspace_size(args, GetParam(), bytes));
  EXPECT_EQ(bytes, workspace_bytes(layer.select(), GetParam()));
}

INSTANTIATE_TEST_SUITE_P(, Operations, host_backends(), name_of_backend);

}  // namespace
}  // namespace sparsemla::test
