#pragma once

#include "backends/problems/grouped_attention.h"
#include "ops/checker.h"
#include "sparsemla/attention.h"

namespace sparsemla::ops {

// Fills in the lists of `view` and `grouped`, whose caches are checked already. Errors call the whole `name`, and its
// members `owner` followed by their own names.
void check_lists(Checker& check, const char* name, const Name& owner, const Keys& keys, Axis& rows, KeysView& view,
                 GroupedKeysView& grouped);

}  // namespace sparsemla::ops
