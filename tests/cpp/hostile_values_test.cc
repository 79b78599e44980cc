// Wrong values in the integer tensors. Every Array checks its guard bytes, and the sanitizers see the rest.
#include <gtest/gtest.h>

#include <algorithm>

#include "support/layer.h"

namespace sparsemla::test {
namespace {

using HostileValues = BackendTest;

void spoil(Random& random, std::span<int32_t> values, int percent) {
  for (int32_t& value : values) {
    if (uniform(random, 0, 99) < percent) value = hostile_value(random);
  }
}

TEST_P(HostileValues, NeverReachOutsideATensor) {
  Layer layer;
  std::vector<Ints> sound;
  for (const Array* array : layer.device_values()) sound.push_back(array->ints());
  for (uint64_t seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    layer.lengths_include_new = seed % 2 == 0;
    for (auto values = sound.begin(); const Array* array : layer.device_values()) {
      std::ranges::copy(*values++, array->as<int32_t>().begin());
      spoil(random, array->as<int32_t>(), seed % 3 == 0 ? 70 : 20);
    }
    layer.for_each_call([](auto operation, const auto& args) { EXPECT_OK(run(operation, args, GetParam())); });
  }
}

// What the rows before and after those of request 1 get from selection and attention.
std::vector<uint8_t> results_of_the_others(const Layer& layer, Backend backend) {
  std::vector<uint8_t> results;
  const auto keep = [&](const Array& array) {
    const std::span<uint8_t> bytes = array.as<uint8_t>();
    const size_t row_bytes = bytes.size() / Layer::kRows;
    std::ranges::copy(bytes.first(layer.row_offsets.ints()[1] * row_bytes), std::back_inserter(results));
    std::ranges::copy(bytes.subspan(layer.row_offsets.ints()[2] * row_bytes), std::back_inserter(results));
  };
  EXPECT_OK(run(select, layer.select(), backend));
  keep(layer.positions);
  for (AttentionArgs args : {layer.sparse_attention(), layer.masked_attention()}) {
    args.batch_invariant = true;
    EXPECT_OK(run(attention, args, backend));
    keep(layer.out);
    keep(layer.lse);
  }
  return results;
}

TEST_P(HostileValues, OfOneRequestLeaveTheOthersRight) {
  const Layer layer;
  const std::vector<uint8_t> expected = results_of_the_others(layer, GetParam());
  for (uint64_t seed = 0; seed < 100; ++seed) {
    Random random(seed);
    for (const Array* array : {&layer.cache_lengths, &layer.cache_starts, &layer.page_table, &layer.padded_lengths}) {
      const size_t each = array->as<int32_t>().size() / Layer::kRequests;
      spoil(random, array->as<int32_t>().subspan(each, each), 50);
    }
    for (const Array* array : {&layer.starts, &layer.ends, &layer.counts, &layer.parents, &layer.indices}) {
      const size_t each = array->as<int32_t>().size() / Layer::kRows;
      spoil(random, array->as<int32_t>().subspan(each, 5 * each), 50);
    }
    ASSERT_TRUE(results_of_the_others(layer, GetParam()) == expected) << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(, HostileValues, host_backends(), name_of_backend);

}  // namespace
}  // namespace sparsemla::test
