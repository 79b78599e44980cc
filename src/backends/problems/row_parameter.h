#pragma once

#include <cstdint>

#include "core/portable.h"

namespace sparsemla {

template <class T>
struct RowParameter {
  T value{};
  const T* values = nullptr;  // Overrides `value`.
  bool per_row = false;       // Otherwise `values` has one entry for all rows.

  SPARSEMLA_PORTABLE T at(int32_t row) const { return values == nullptr ? value : values[per_row ? row : 0]; }
};

}  // namespace sparsemla
