// The pieces of error messages. Nothing here allocates until a message is put together.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <sstream>
#include <string>

#include "sparsemla/tensor.h"

namespace sparsemla::ops {

// An argument's name in up to three pieces, such as "extra.", "cache" and ".data".
struct Name {
  Name(const char* first = "", const char* second = "", const char* third = "") : pieces{first, second, third} {}

  // For a name of at most two pieces.
  Name member(const char* suffix) const { return {pieces[0], pieces[1], suffix}; }

  const char* pieces[3];
};

// A set of element types.
class DTypes {
 public:
  constexpr DTypes(DType dtype) : bits_(bit(dtype)) {}
  constexpr DTypes(std::initializer_list<DType> dtypes) {
    for (const DType dtype : dtypes) bits_ |= bit(dtype);
  }

  constexpr bool contains(DType dtype) const { return (bits_ & bit(dtype)) != 0; }

 private:
  static constexpr uint32_t bit(DType dtype) {
    const auto index = static_cast<uint32_t>(dtype);
    return index < 32 ? 1U << index : 0;
  }

  uint32_t bits_ = 0;
};

inline constexpr DTypes kFloats{DType::kFloat32, DType::kBFloat16, DType::kFloat16};

// Prints as "3 rows" or "width 512".
struct Quantity {
  const char* unit;
  int64_t count;
};

// Prints as "[3, 4]".
struct ShapeOf {
  const Tensor& tensor;
};

std::ostream& operator<<(std::ostream& out, const Name& name);
std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, DTypes dtypes);
std::ostream& operator<<(std::ostream& out, Device device);
std::ostream& operator<<(std::ostream& out, Quantity quantity);
std::ostream& operator<<(std::ostream& out, ShapeOf shape);

template <class... Pieces>
std::string concatenate(const Pieces&... pieces) {
  std::ostringstream out;
  (out << ... << pieces);
  return out.str();
}

// "a, b or c", gathered one choice at a time.
class Alternatives {
 public:
  template <class Choice>
  void add(const Choice& choice) {
    if (!last_.empty()) earlier_ += (earlier_.empty() ? "" : ", ") + last_;
    last_ = concatenate(choice);
  }

  std::string text() const { return earlier_.empty() ? last_ : earlier_ + " or " + last_; }

 private:
  std::string earlier_;
  std::string last_;
};

}  // namespace sparsemla::ops
