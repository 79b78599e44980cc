// Tables that add to the logits.
#pragma once

#include <cstdint>

#include "core/batch_view.h"
#include "core/numbers.h"
#include "core/views.h"

namespace sparsemla::masks {

// A query and a key, as the tables are indexed.
struct BiasPlace {
  int32_t row;
  int32_t key;       // Its logical index.
  int32_t distance;  // From its position to the query's.
};

struct BiasTable {
  AnyRows values;  // [T, H, columns]; the head stride is 0 where the heads share a table.
  int32_t columns = 0;
  bool relative = false;

  SPARSEMLA_PORTABLE float at(const BiasPlace& place, int32_t head) const {
    const int32_t column = relative ? place.distance : place.key;
    if (column < 0 || column >= columns) return relative ? 0.0F : -kInfinity;
    return load_float(values.row(place.row, head), values.dtype, column);
  }
};

}  // namespace sparsemla::masks
