#include "backends/cuda/common/attention/kernel.cuh"
#include "backends/cuda/sm80/attention/arch.cuh"

namespace sparsemla::gpu::attention {

template Variants variants_in_shard<sm80::AttentionArch, 1>(int);

}  // namespace sparsemla::gpu::attention
