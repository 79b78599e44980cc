#pragma once

#include <cstddef>

#include "sparsemla/execution.h"

namespace sparsemla {

enum class TopKOrder { kValue, kIndex };

struct TopKArgs {
  Tensor x;  // f32, bf16, fp16, int32 or int64 [..., columns]
  int k = 0;
  Tensor row_k;   // Optional contiguous int32, one entry a row.
  Tensor starts;  // Likewise.
  Tensor ends;    // Likewise.
  bool largest = true;
  TopKOrder order = TopKOrder::kValue;
  Tensor out_values;   // [..., k] in x's type
  Tensor out_indices;  // int32 or int64 [..., k]
};
Status top_k(const TopKArgs& args, const Execution& execution = {});
Status workspace_size(const TopKArgs& args, Backend backend, size_t& bytes);

}  // namespace sparsemla
