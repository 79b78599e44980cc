#pragma once

#include <cstddef>

#include "sparsemla/cache.h"

namespace sparsemla {

// Every source is read before any destination is written. A pair with an invalid slot is skipped.
struct CopyEntriesArgs {
  PagedCache cache;
  Tensor sources;         // int32 [n]
  Tensor destinations;    // int32 [n]
  bool disjoint = false;  // A promise that no slot is both, which saves the pass through the workspace.
};
Status copy_entries(const CopyEntriesArgs& args, const Execution& execution = {});
Status workspace_size(const CopyEntriesArgs& args, Backend backend, size_t& bytes);

}  // namespace sparsemla
