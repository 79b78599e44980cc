// What the host knows of one compiled attention kernel.
#pragma once

#include <array>

#include "backends/backend.h"
#include "backends/cuda/attention/params.h"

namespace sparsemla::gpu::attention {

inline constexpr int kMaxKeyStages = 4;

struct Variant {
  int lines = 0;  // 0 if there is no such kernel.
  int tile_keys = 0;
  int resident_blocks = 0;  // On one SM, shared memory permitting.
  int shared_limit = 0;
  bool converts_queries = true;  // If not, they must have the keys' type.
  bool starts_early = false;     // While the kernel before it still runs.
  bool pairs_parts = false;      // Whether two blocks can merge a row that is cut in two.
  bool halves_stages = false;
  int thread_sums = 0;  // The accumulators of a thread that adds values.
  int fixed_bytes = 0;
  int second_term_bytes = 0;
  int stage_bytes = 0;
  float tile_microseconds = 0.0F;  // When the keys arrive in time.
  Status (*launch)(const Launch& launch, int blocks, int shared_bytes, const Params& params) = nullptr;
};

// The kernels for one layout, narrowest first.
using Variants = std::array<Variant, 3>;

// Each generation's kernels are compiled in shards, one a file. Layout l of kLayouts is in shard l % kShards.
inline constexpr int kShards = 5;

template <class Arch, int kShard>
Variants variants_in_shard(int layout_index);

template <class Arch, int kShard = 0>
Variants find_variants(int layout_index) {
  if constexpr (kShard + 1 < kShards) {
    if (layout_index % kShards != kShard) return find_variants<Arch, kShard + 1>(layout_index);
  }
  return variants_in_shard<Arch, kShard>(layout_index);
}

using FindVariants = Variants (*)(int layout_index);

}  // namespace sparsemla::gpu::attention
