// Which attention calls the short kernel takes, and how it cuts them up.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/backend.h"
#include "backends/cuda/attention/params.h"

namespace sparsemla::gpu::sm90::low_latency {

inline constexpr int kTileKeys = 64;
inline constexpr int kHalfTileKeys = kTileKeys / 2;
inline constexpr int kMostTiles = 4;

// The kernel comes in these two widths.
inline constexpr int kFewestQRows = 8;
inline constexpr int kMostQRows = 16;

// FP8 rows with a scale for each group of channels, and at most one chunk of plain ones.
constexpr bool has_kernel(const Layout& layout) {
  const bool group_scales = layout.scales.type == ScaleType::kFloat32 || layout.scales.type == ScaleType::kE8m0;
  return group_scales && layout.plain.channels <= 64;
}

// A CTA takes `q_rows` heads of one row, and `split_keys` places of its lists.
struct Plan {
  int32_t q_rows = 0;
  int32_t split_keys = 0;  // A multiple of half a tile.
  int32_t splits = 0;
};

// From the shapes alone. Nothing if the kernel does not suit them.
std::optional<Plan> plan_for(const AttentionProblem& problem, int sm_count);

// Leaves the splits in their partials. The rows must be aligned.
Status launch_splits(const Launch& launch, const gpu::attention::Params& params, const Plan& plan);

}  // namespace sparsemla::gpu::sm90::low_latency
