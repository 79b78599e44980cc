#include "backends/cuda/attention/general/kernel.cuh"
#include "backends/cuda/arch/sm80/attention_traits.cuh"

namespace sparsemla::gpu::attention {

template Variants variants_in_shard<sm80::AttentionArch, 2>(int);

}  // namespace sparsemla::gpu::attention
