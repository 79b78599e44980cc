// What the host knows of one compiled attention kernel.
#pragma once

#include <array>

#include "backends/backend.h"
#include "backends/cuda/attention/params.h"

namespace sparsemla::gpu::attention {

inline constexpr int kMaxKeyStages = 4;

struct Variant {
  int q_rows = 0;  // 0 if there is no such kernel.
  int tile_keys = 0;
  int ctas_per_sm = 0;  // On one SM, shared memory permitting.
  int shared_limit = 0;
  bool converts_queries = true;      // If not, they must have the keys' type.
  bool uses_pdl = false;             // While the kernel before it still runs.
  bool combines_in_cluster = false;  // Whether two CTAs can combine a row that is cut in two.
  bool halves_stages = false;
  int thread_accs = 0;  // The accumulators of a thread that adds values.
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

template <class Traits, int kShard>
Variants variants_in_shard(int layout_index);

template <class Traits, int kShard = 0>
Variants find_variants(int layout_index) {
  if constexpr (kShard + 1 < kShards) {
    if (layout_index % kShards != kShard) return find_variants<Traits, kShard + 1>(layout_index);
  }
  return variants_in_shard<Traits, kShard>(layout_index);
}

using FindVariants = Variants (*)(int layout_index);

}  // namespace sparsemla::gpu::attention
