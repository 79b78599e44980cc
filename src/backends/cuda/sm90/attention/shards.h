#pragma once

#include "backends/cuda/common/attention/variant.h"

namespace sparsemla::sm90 {

inline constexpr int kAttentionShards = 5;

// Each is compiled in a file of its own.
template <int kShard>
gpu::attention::Variants attention_shard(int layout_index);

}  // namespace sparsemla::sm90
