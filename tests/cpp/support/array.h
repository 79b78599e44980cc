// Host tensors for tests.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <random>
#include <span>
#include <vector>

#include "sparsemla/tensor.h"

namespace sparsemla::test {

using Random = std::mt19937_64;
using Ints = std::vector<int32_t>;
using Floats = std::vector<float>;

// Both ends included.
int32_t uniform(Random& random, int32_t least, int32_t most);

// A small value near a real size, or one from the far ends of int32.
int32_t hostile_value(Random& random);

// A contiguous tensor that starts out dirty, between guard bytes. The test fails if they have changed by the time the
// array is destroyed. Under AddressSanitizer, reading them fails too.
class Array {
 public:
  Array(DType dtype, std::initializer_list<int64_t> shape);
  ~Array();
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;

  // A vector, unless a shape is given.
  explicit Array(const Ints& values) : Array(values, {std::ssize(values)}) {}
  Array(const Ints& values, std::initializer_list<int64_t> shape);
  Array(const Floats& values, std::initializer_list<int64_t> shape, DType dtype = DType::kFloat32);

  // Standard normal values of a floating type.
  Array(Random& random, DType dtype, std::initializer_list<int64_t> shape);

  operator Tensor() const { return tensor_; }

  template <class T>
  std::span<T> as() const {
    return {static_cast<T*>(tensor_.data), bytes_ / sizeof(T)};
  }

  Ints ints() const;
  Floats floats() const;
  std::vector<uint8_t> bytes() const;

  static constexpr uint8_t kDirt = 0xFF;  // NaN in every floating type, and -1 in the integers.

 private:
  std::span<uint8_t> guard(int side);

  Tensor tensor_;
  size_t bytes_;
  std::vector<uint8_t> storage_;
};

}  // namespace sparsemla::test
