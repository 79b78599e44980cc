// Checked arguments of copy_entries, and the addresses of its passes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/problems/key_heads.h"
#include "formats/cache_view.h"

namespace sparsemla {

enum class CopyPass { kDirect, kToWorkspace, kFromWorkspace };

struct EntryAddress {
  std::byte* row = nullptr;
  std::byte* scales = nullptr;
};

struct EntryCopy {
  EntryAddress from;
  EntryAddress to;

  SPARSEMLA_PORTABLE bool valid() const { return from.row != nullptr; }
};

struct CopyEntriesProblem {
  CacheView cache;
  const int32_t* sources = nullptr;
  const int32_t* destinations = nullptr;
  int32_t rows = 0;
  int32_t row_bytes = 0;    // Without padding. With `key_heads`, of all keys and values of an entry.
  int32_t scale_bytes = 0;  // Of an entry's scales that lie outside its row.
  bool disjoint = false;
  KeyHeadsView key_heads;

  std::span<const CopyPass> passes() const {
    static constexpr CopyPass kOnePass[] = {CopyPass::kDirect};
    static constexpr CopyPass kTwoPasses[] = {CopyPass::kToWorkspace, CopyPass::kFromWorkspace};
    if (disjoint) return kOnePass;
    return kTwoPasses;
  }

  // The workspace has all rows, and then all scales.
  size_t workspace_bytes() const { return disjoint ? 0 : static_cast<size_t>(rows) * (row_bytes + scale_bytes); }

  // What a pass does for pair `index`, which has these slots.
  SPARSEMLA_PORTABLE EntryCopy copy(CopyPass pass, std::byte* workspace, int32_t index, int32_t source,
                                    int32_t destination) const {
    const Entry from = cache.slot_entry(source);
    const Entry to = cache.slot_entry(destination);
    if (!from.valid() || !to.valid()) return {};
    const auto cached = [&](Entry entry) {
      return EntryAddress{cache.row(entry), scale_bytes > 0 ? cache.row_scales(entry) : nullptr};
    };
    if (pass == CopyPass::kDirect) return {cached(from), cached(to)};
    const EntryAddress staged{workspace + int64_t{index} * row_bytes,
                              workspace + int64_t{rows} * row_bytes + int64_t{index} * scale_bytes};
    return pass == CopyPass::kToWorkspace ? EntryCopy{cached(from), staged} : EntryCopy{staged, cached(to)};
  }
};

inline size_t copy_entries_workspace(const CopyEntriesProblem& problem, int /*device*/) {
  return problem.workspace_bytes();
}

}  // namespace sparsemla
