#pragma once

#include <cstdint>

#include "core/portable.h"

namespace sparsemla {

// An int32 or int64 vector. Engines keep slots and positions in int64, and converting them would take a launch.
struct IndexVector {
  const int32_t* words = nullptr;
  bool wide = false;

  SPARSEMLA_PORTABLE bool given() const { return words != nullptr; }

  // These two read an element without waiting for it. It is in [0, INT32_MAX] if neither says otherwise.
  SPARSEMLA_PORTABLE const int32_t* low_word(int32_t index) const { return words + (wide ? 2 * index : index); }
  SPARSEMLA_PORTABLE int32_t high_word(int32_t index) const { return wide ? words[2 * index + 1] : 0; }

  SPARSEMLA_PORTABLE int64_t operator[](int32_t index) const {
    return wide ? reinterpret_cast<const int64_t*>(words)[index] : words[index];
  }
};

}  // namespace sparsemla
