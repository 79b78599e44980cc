#include "array.h"

#include <gtest/gtest.h>
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/numbers.h"

namespace sparsemla::test {
namespace {

constexpr size_t kGuardBytes = 4096;
constexpr uint8_t kGuard = 0xA5;

}  // namespace

int32_t uniform(Random& random, int32_t least, int32_t most) {
  return std::uniform_int_distribution<int32_t>(least, most)(random);
}

int32_t hostile_value(Random& random) {
  switch (uniform(random, 0, 5)) {
    case 0: return INT32_MAX - uniform(random, 0, 3);
    case 1: return INT32_MIN + uniform(random, 0, 3);
    case 2: return uniform(random, INT32_MIN, INT32_MAX);
    case 3: return uniform(random, -2, 2);
    default: return uniform(random, -10, 100);
  }
}

Array::Array(DType dtype, std::initializer_list<int64_t> shape)
    : bytes_(std::accumulate(shape.begin(), shape.end(), int64_t{size_of(dtype)}, std::multiplies())),
      storage_(bytes_ + 2 * kGuardBytes, kDirt) {
  tensor_ = Tensor::contiguous(storage_.data() + kGuardBytes, dtype, shape);
  for (const int side : {0, 1}) {
    std::ranges::fill(guard(side), kGuard);
    ASAN_POISON_MEMORY_REGION(guard(side).data(), kGuardBytes);
  }
}

Array::~Array() {
  for (const int side : {0, 1}) {
    ASAN_UNPOISON_MEMORY_REGION(guard(side).data(), kGuardBytes);
    EXPECT_EQ(std::ranges::count(guard(side), kGuard), kGuardBytes) << "a write " << (side == 0 ? "before" : "after");
  }
}

Array::Array(const Ints& values, std::initializer_list<int64_t> shape) : Array(DType::kInt32, shape) {
  for (size_t index = 0; index < as<int32_t>().size(); ++index) as<int32_t>()[index] = values.at(index);
}

Array::Array(const Floats& values, std::initializer_list<int64_t> shape, DType dtype) : Array(dtype, shape) {
  for (size_t index = 0; index < bytes_ / size_of(dtype); ++index) {
    store_float(tensor_.data, dtype, static_cast<int64_t>(index), values.at(index));
  }
}

Array::Array(Random& random, DType dtype, std::initializer_list<int64_t> shape) : Array(dtype, shape) {
  std::normal_distribution<float> normal;
  const auto count = static_cast<int64_t>(bytes_ / size_of(dtype));
  for (int64_t index = 0; index < count; ++index) store_float(tensor_.data, dtype, index, normal(random));
}

Ints Array::ints() const { return {as<int32_t>().begin(), as<int32_t>().end()}; }

Floats Array::floats() const {
  Floats values(bytes_ / size_of(tensor_.dtype));
  for (int64_t index = 0; index < std::ssize(values); ++index) {
    values[index] = load_float(tensor_.data, tensor_.dtype, index);
  }
  return values;
}

std::vector<uint8_t> Array::bytes() const { return {as<uint8_t>().begin(), as<uint8_t>().end()}; }

std::span<uint8_t> Array::guard(int side) { return {storage_.data() + side * (kGuardBytes + bytes_), kGuardBytes}; }

}  // namespace sparsemla::test
