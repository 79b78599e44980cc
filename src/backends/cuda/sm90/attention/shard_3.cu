#include "backends/cuda/common/attention/kernel.cuh"
#include "backends/cuda/sm90/attention/arch.cuh"

namespace sparsemla::gpu::attention {

template Variants variants_in_shard<sm90::AttentionArch, 3>(int);

}  // namespace sparsemla::gpu::attention
