// Tables that add to the logits.
#pragma once

#include <cstdint>

#include "core/batch_view.h"
#include "core/numbers.h"
#include "core/views.h"

namespace sparsemla::masks {

struct BiasTable {
  AnyRows values;  // [T, H, columns]; the head stride is 0 where the heads share a table.
  int32_t columns = 0;
  bool relative = false;

  SPARSEMLA_PORTABLE float at(int32_t row, int32_t position, int32_t head, int32_t key) const {
    const int32_t column = relative ? position - key : key;
    if (column < 0 || column >= columns) return relative ? 0.0F : -kInfinity;
    return load_float(values.row(row, head), values.dtype, column);
  }
};

}  // namespace sparsemla::masks
