#include "backends/cuda/arch/sm90/attention_traits.cuh"
#include "backends/cuda/attention/general/kernel.cuh"

namespace sparsemla::gpu::attention {

template Variants variants_in_shard<sm90::AttentionTraits, 3>(int);

}  // namespace sparsemla::gpu::attention
