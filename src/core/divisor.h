#pragma once

#include <cstdint>

#include "core/portable.h"

namespace sparsemla {

// Division of a non-negative int32 by a positive run-time constant, as one multiplication and one shift.
class Divisor {
 public:
  Divisor() = default;

  SPARSEMLA_PORTABLE explicit Divisor(int32_t value) : value_(value) {
    while ((int64_t{1} << (shift_ - 31)) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>(((uint64_t{1} << shift_) + value - 1) / value);
  }

  SPARSEMLA_PORTABLE int32_t value() const { return value_; }
  SPARSEMLA_PORTABLE int32_t quotient(int32_t n) const {
    return static_cast<int32_t>((uint64_t{static_cast<uint32_t>(n)} * multiplier_) >> shift_);
  }
  SPARSEMLA_PORTABLE int32_t remainder(int32_t n) const { return n - quotient(n) * value_; }

 private:
  int32_t value_ = 1;
  uint32_t multiplier_ = 1U << 31;
  int32_t shift_ = 31;
};

}  // namespace sparsemla
