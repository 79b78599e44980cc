#include "ops/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "support/layer.h"

namespace sparsemla::test {
namespace {

// An array in imaginary memory.
struct Strided {
  static Strided draw(Random& random) {
    Strided array{.address = 10'000 + uniform(random, 0, 60), .element_bytes = 1 << uniform(random, 0, 2)};
    for (int axes = uniform(random, 0, 4); axes > 0; --axes) {
      array.shape.push_back(uniform(random, 0, 30) == 0 ? 0 : uniform(random, 1, 4));
      array.byte_strides.push_back(uniform(random, -12, 12) * uniform(random, 1, 8));
    }
    return array;
  }

  ops::Footprint footprint() const {
    return {reinterpret_cast<const void*>(address), shape, byte_strides, 1, element_bytes};
  }

  // The address of each byte of each element.
  std::vector<int64_t> bytes() const {
    std::vector<int64_t> found(element_bytes);
    std::iota(found.begin(), found.end(), address);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      for (const int64_t start : std::exchange(found, {})) {
        for (int64_t index = 0; index < shape[axis]; ++index) found.push_back(start + index * byte_strides[axis]);
      }
    }
    return found;
  }

  int64_t address;
  int64_t element_bytes;
  std::vector<int64_t> shape;
  std::vector<int64_t> byte_strides;
};

TEST(Overlap, AgreesWithListingEveryByte) {
  Random random;
  std::array<int, 2> pairs{};
  std::array<int, 2> singles{};
  for (int draw = 0; draw < 20'000; ++draw) {
    const Strided a = Strided::draw(random);
    const Strided b = Strided::draw(random);
    const std::vector<int64_t> listed = a.bytes();
    const std::set<int64_t> distinct(listed.begin(), listed.end());
    const bool shared = std::ranges::any_of(b.bytes(), [&](int64_t byte) { return distinct.contains(byte); });
    const bool repeated = distinct.size() < listed.size();
    ASSERT_EQ(ops::overlap(a.footprint(), b.footprint()), shared) << draw;
    ASSERT_EQ(ops::overlaps_itself(a.footprint()), repeated) << draw;
    ++pairs[shared];
    ++singles[repeated];
  }
  EXPECT_GT(std::min({pairs[0], pairs[1], singles[0], singles[1]}), 2'000);
}

TEST(Overlap, HugeViewsThatInterleaveAreApart) {
  constexpr int64_t kRows = 16'000'000;
  const auto overlap = [](const Strided& a, const Strided& b) { return ops::overlap(a.footprint(), b.footprint()); };
  const Strided keys{4096, 1, {kRows, 64, 128}, {8448, 128, 1}};
  EXPECT_FALSE(overlap(keys, {4096 + 8192, 4, {kRows, 64}, {8448, 4}}));
  EXPECT_TRUE(overlap(keys, {4096 + 8196, 4, {kRows, 64}, {8448, 4}}));
  const Strided every_second_row{4096, 2, {kRows, 300}, {2000, 2}};
  EXPECT_FALSE(overlap(every_second_row, {4696, 2, {kRows, 200}, {3000, 2}}));
  EXPECT_TRUE(overlap(every_second_row, {4694, 2, {kRows, 200}, {3000, 2}}));
}

Tensor at(Tensor tensor, const Tensor& place) {
  tensor.data = place.data;
  return tensor;
}

bool names(const Status& status, const std::string& both) {
  return status.code() == StatusCode::kInvalidArgument && status.message().find(both) != std::string::npos;
}

using Overlaps = BackendTest;

TEST_P(Overlaps, AreRefusedByName) {
  const Layer layer;
  const std::vector<uint8_t> logits = layer.logits.bytes();
  TopKArgs ranking = layer.top_k();
  ranking.out_values = at(ranking.out_values, ranking.x);
  EXPECT_EQ(run(top_k, ranking, GetParam()).message(),
            "top_k: out_values overlaps x, but the call writes to it, so it must share no memory");
  SampleArgs sampling = layer.sample();
  sampling.out_valid = at(sampling.out_valid, sampling.logits);
  EXPECT_TRUE(names(run(sample, sampling, GetParam()), "out_valid overlaps logits"));
  EXPECT_EQ(layer.logits.bytes(), logits);

  AppendArgs appending = layer.append();
  appending.rows = at(appending.rows, appending.cache.data);
  EXPECT_TRUE(names(run(append, appending, GetParam()), "cache.data overlaps rows"));
  AppendPooledArgs pooling = layer.append_pooled();
  pooling.keys = at(pooling.keys, pooling.tail);
  EXPECT_TRUE(names(run(append_pooled, pooling, GetParam()), "tail overlaps keys"));

  AttentionArgs attending = layer.sparse_attention();
  attending.max_logits = attending.lse;
  EXPECT_TRUE(names(run(attention, attending, GetParam()), "lse overlaps max_logits"));
  attending = layer.sparse_attention();
  attending.lse.strides[0] = 2;
  EXPECT_TRUE(names(run(attention, attending, GetParam()), "lse overlaps itself"));

  ranking = layer.top_k();
  const Array workspace(DType::kUInt8, {workspace_bytes(ranking, GetParam()) + 256});
  ranking.out_indices = at(ranking.out_indices, workspace);
  EXPECT_TRUE(names(top_k(ranking, with_workspace(GetParam(), workspace)), "out_indices overlaps workspace"));
}

TEST_P(Overlaps, OfInputsAreLegal) {
  const Layer layer;
  AppendPooledArgs pooling = layer.append_pooled();
  pooling.gates = pooling.keys;
  EXPECT_OK(run(append_pooled, pooling, GetParam()));
}

INSTANTIATE_TEST_SUITE_P(, Overlaps, host_backends(), name_of_backend);

}  // namespace
}  // namespace sparsemla::test
