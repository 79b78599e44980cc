// Checked arguments of top-k. Rows are aligned only to their element size.
#pragma once

#include <cstdint>

#include "core/views.h"
#include "sparsemla/top_k.h"

namespace sparsemla {

struct TopKProblem {
  FlatRows x;
  int32_t rows = 0;
  int32_t columns = 0;
  int32_t k = 0;
  const int32_t* row_k = nullptr;
  RowBounds bounds;
  bool largest = true;
  TopKOrder order = TopKOrder::kValue;
  FlatRows out_values;
  FlatRows out_indices;  // int32 or int64

  SPARSEMLA_PORTABLE int32_t wanted(int32_t row) const {
    return row_k == nullptr || row_k[row] < 0 ? k : min_of(row_k[row], k);
  }
};

}  // namespace sparsemla
