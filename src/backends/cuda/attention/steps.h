// The small kernels around the attention kernel.
#pragma once

#include <cstdint>

#include "backends/backend.h"
#include "backends/cuda/attention/params.h"

namespace sparsemla::gpu::attention {

// Fills the plan of a balanced partition.
Status plan_work(const Launch& launch, const Params& params);

// Combines the partial results of the rows that have any. With `batch_invariant` they are always summed in order.
Status combine_partials(const Launch& launch, const Params& params, int usual_splits);

// Room for the lists of some rows, addressed by the rows' own numbers.
struct PackedLists {
  Matrix<int32_t> indices;
  int32_t* lengths = nullptr;
};

// Lists the main keys that each of `rows` sees, in order and without gaps.
Status pack_visible_keys(const Launch& launch, const AttentionProblem& problem, Range rows, const PackedLists& lists);

}  // namespace sparsemla::gpu::attention
