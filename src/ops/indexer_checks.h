// The checks that the indexer's operations share.
#pragma once

#include <cstdint>

#include "backends/problems/indexer.h"
#include "ops/checker.h"
#include "sparsemla/indexer.h"

namespace sparsemla::ops {

// Fixes `rows`.
ScoringView check_index_query(Checker& check, const IndexQuery& query, Axis& rows);

// The columns of a row of `pools` expanded pools.
Axis expanded_columns(Checker& check, int32_t pools, int32_t kpool, bool with_tail);

SelectionView check_selection(Checker& check, const Selection& out, Axis& rows, Axis columns, int32_t k);

}  // namespace sparsemla::ops
