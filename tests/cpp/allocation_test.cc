// Counts every use of operator new in this executable.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "support/layer.h"

namespace {

std::atomic<int64_t> allocations = 0;

}  // namespace

// Not inlined, or GCC takes the pairing of new with free for a mistake.
[[gnu::noinline]] void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes);
}

[[gnu::noinline]] void* operator new(size_t bytes) {
  void* memory = operator new(bytes, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace sparsemla::test {
namespace {

template <class Call>
int64_t allocations_of(const Call& call) {
  const int64_t before = allocations;
  const Status status = call();
  return allocations - before;
}

using Allocation = BackendTest;

TEST_P(Allocation, NoCallAllocates) {
  const Layer layer;
  layer.for_each_call([](auto operation, const auto& args) {
    SCOPED_TRACE(typeid(args).name());
    const Array workspace(DType::kUInt8, {workspace_bytes(args, GetParam())});
    const auto call = [&] { return operation(args, with_workspace(GetParam(), workspace)); };
    EXPECT_EQ(allocations_of(call), 0);
    EXPECT_OK(call());
  });
  EXPECT_EQ(allocations_of([&] { return validate(layer.batch(), layer.latent_cache()); }), 0);
  const ValidateArgs everything{.batch = layer.batch(),
                                .keys = {.cache = layer.latent_cache(), .indices = layer.best_indices},
                                .require_pages = true,
                                .slots = layer.slots,
                                .tail = layer.tail,
                                .tail_slots = layer.tail_slots,
                                .parents = layer.parents};
  for (int32_t next = 0; int32_t & index : layer.best_indices.as<int32_t>()) index = next++ % Layer::kChosen;
  EXPECT_EQ(allocations_of([&] { return validate(everything); }), 0);
}

TEST_P(Allocation, NorDoesACallWithKeyHeads) {
  Random random(1);
  const Array keys(DType::kUInt8, {1, 4, 2, 64});
  const Array values(DType::kUInt8, {1, 4, 2, 64});
  const Array scales(Floats{0.5F, 0.25F}, {2});
  const Array rows(random, DType::kBFloat16, {1, 2, 64});
  const Array slots(Ints{3});
  const Array indices(Ints{3, 3}, {1, 2, 1});
  const Array out(DType::kBFloat16, {1, 2, 64});
  const Array lse(DType::kFloat32, {1, 2});
  const Array read_keys(DType::kFloat32, {1, 2, 64});
  const Array read_values(DType::kFloat32, {1, 2, 64});
  const PagedCache cache{
      .data = keys, .format = Format::kFp8, .values = values, .value_scale = 1.0F, .head_scales = scales};
  const auto expect_none = []<class Args>(Operation<Args> operation, const Args& args) {
    const Array workspace(DType::kUInt8, {workspace_bytes(args, GetParam())});
    const auto call = [&] { return operation(args, with_workspace(GetParam(), workspace)); };
    EXPECT_EQ(allocations_of(call), 0) << call().message();
  };
  expect_none(append, AppendArgs{.cache = cache, .rows = rows, .slots = slots, .values = rows});
  expect_none(copy_entries, CopyEntriesArgs{.cache = cache, .sources = slots, .destinations = slots});
  expect_none(gather, GatherArgs{.cache = cache, .slots = slots, .out = read_keys, .out_values = read_values});
  expect_none(attention, AttentionArgs{.q = rows,
                                       .keys = {.cache = cache, .indices = indices, .physical = true},
                                       .scale = 1.0F,
                                       .out = out,
                                       .lse = lse});
  EXPECT_EQ(out.floats(), read_values.floats());
}

TEST_P(Allocation, TheCountSeesAnErrorsMessage) {
  EXPECT_GT(allocations_of([] { return top_k({}, {GetParam()}); }), 0);
}

INSTANTIATE_TEST_SUITE_P(, Allocation, host_backends(), name_of_backend);

}  // namespace
}  // namespace sparsemla::test
