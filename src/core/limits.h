// The largest sizes that a call accepts. Back ends may rely on them; docs/limits.md lists them for users.
#pragma once

#include <cstdint>

namespace sparsemla {

inline constexpr int32_t kMaxHeads = 128;
inline constexpr int32_t kMaxRows = 16'000'000;  // Also requests. Times kMaxHeads it still fits in an int32.
inline constexpr int32_t kMaxColumns = 1 << 24;  // Entries of one request, k, top-k columns and the vocabulary.
inline constexpr int32_t kMaxPool = 1024;        // Tokens in a pool.
inline constexpr int32_t kMaxParts = 1024;       // Forced splits, and the parts of a merge.
inline constexpr int32_t kMaxLogprobs = 128;     // The best tokens that a row reports.
inline constexpr int32_t kMaxIndexWidth = 128;

}  // namespace sparsemla
