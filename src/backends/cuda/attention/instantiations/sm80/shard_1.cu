#include "backends/cuda/arch/sm80/attention_traits.cuh"
#include "backends/cuda/attention/general/kernel.cuh"

namespace sparsemla::gpu::attention {

template Variants variants_in_shard<sm80::AttentionTraits, 1>(int);

}  // namespace sparsemla::gpu::attention
