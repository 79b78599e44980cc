#include "backends/cuda/attention/key_heads/kernel.cuh"

namespace sparsemla::gpu::attention::key_heads {

template Status launch_attention<DType::kBFloat16>(const Params&, int, const Launch&);

}  // namespace sparsemla::gpu::attention::key_heads
