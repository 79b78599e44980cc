// The checks that the indexer's operations share.
#pragma once

#include <cstdint>

#include "backends/problems/indexer.h"
#include "ops/checker.h"
#include "sparsemla/indexer.h"

namespace sparsemla::ops {

// Fixes `rows`.
ScoringView check_index_query(Checker& check, const IndexQuery& query, Axis& rows);

ScoringOptions check_scoring_options(Checker& check, const IndexQuery& query, Axis& rows, int32_t heads);

// An output of [rows, columns], or [rows, groups, columns] if the options have that axis.
CheckedTensor check_group_rows(Checker& check, const Name& name, const Tensor& tensor, DType dtype, Axis& rows,
                               const ScoringOptions& options, Axis columns);

// The columns of a row of `pools` expanded pools.
Axis expanded_columns(Checker& check, int32_t pools, int32_t kpool, bool with_tail);

SelectionView check_selection(Checker& check, const Name& name, const Selection& out, Axis& rows,
                              const ScoringOptions& options, Axis columns, int32_t k);

}  // namespace sparsemla::ops
