// What the host knows of the compiled attention kernels.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "backends/backend.h"
#include "backends/cuda/attention/params.h"
#include "formats/formats.h"

namespace sparsemla::gpu::attention {

inline constexpr int kMaxKeyStages = 4;
inline constexpr int kMaxVariants = 3;

struct Variant {
  int q_rows = 0;  // 0 if there is no such kernel.
  int tile_keys = 0;
  int ctas_per_sm = 0;  // Shared memory permitting.
  int shared_limit = 0;
  bool converts_queries = true;      // If not, they must have the keys' type.
  bool uses_pdl = false;             // Then an idle SM can warm up the instruction cache.
  bool combines_in_cluster = false;  // Whether two CTAs can combine a row's two splits themselves.
  bool halves_stages = false;
  bool takes_unions = false;  // Of several tokens' lists.
  int thread_accs = 0;        // The PV accumulators of one thread.
  int fixed_bytes = 0;
  int second_term_bytes = 0;
  int stage_bytes = 0;
  float tile_microseconds = 0.0F;  // When the keys arrive in time.
  Status (*launch)(const Launch& launch, int ctas, int shared_bytes, const Params& params) = nullptr;
};

namespace low_latency {

inline constexpr int kTileKeys = 64;
inline constexpr int kHalfTileKeys = kTileKeys / 2;
inline constexpr int kMostTiles = 4;
inline constexpr int kMostSplitKeys = kMostTiles * kTileKeys;

// The kernel comes in these two widths.
inline constexpr int kFewestQRows = 8;
inline constexpr int kMostQRows = 16;

}  // namespace low_latency

// A CTA of the low-latency kernel takes `q_rows` heads of one row, and `split_keys` places of its lists.
struct LowLatencyPlan {
  Range rows;
  int32_t q_rows = 0;
  int32_t split_keys = 0;  // A multiple of half a tile.
  int32_t splits = 0;
  int32_t cta_splits = 1;  // With more, the streaming kernel runs.
};

// One generation's kernels for one layout.
struct LayoutKernels {
  Layout layout;
  std::array<Variant, kMaxVariants> variants{};  // Narrowest first. Without the first, there are none at all.
  // Where these exist, they take the place of `variants` for queries in the keys' type.
  std::array<Variant, kMaxVariants> narrow_variants{};
  Status (*launch_low_latency)(const Launch&, const Params&, const LowLatencyPlan&) = nullptr;  // Optional.
  Status (*launch_streaming)(const Launch&, const Params&, const LowLatencyPlan&) = nullptr;    // Optional.
  int low_latency_keys = 0;  // The most that a CTA of the low-latency kernel takes.
};

using FormatKernels = std::array<LayoutKernels, FormatSpec::kMaxVariants>;

// Defined by the format's file in the generation's folder of instantiations/.
template <class Traits, Format kFormat>
const FormatKernels& format_kernels();

// Null if none of the formats has this layout.
template <class Traits, Format... kFormats>
const LayoutKernels* find_kernels(const Layout& layout) {
  for (const auto kernels_of : {format_kernels<Traits, kFormats>...}) {
    for (const LayoutKernels& kernels : kernels_of()) {
      if (kernels.variants[0].q_rows > 0 && kernels.layout == layout) return &kernels;
    }
  }
  return nullptr;
}

constexpr FormatVariant variant_of(Format format, int index) {
  return std::ranges::find(formats::kAll, format, &FormatSpec::format)->variants[index];
}

// The small kernels around the mainloops.

// Fills the plan of a balanced partition.
Status plan_work(const Launch& launch, const Params& params);

// Combines the partials of the rows that have any. With `batch_invariant` they are always summed in order.
Status combine_partials(const Launch& launch, const Params& params, int usual_splits);

// Room for the lists of some rows, addressed by the rows' own numbers.
struct PackedLists {
  Matrix<int32_t> indices;
  int32_t* lengths = nullptr;
};

// Lists the main keys that each of `rows` sees, in order and without gaps.
Status pack_visible_keys(const Launch& launch, const AttentionProblem& problem, Range rows, const PackedLists& lists);

}  // namespace sparsemla::gpu::attention
