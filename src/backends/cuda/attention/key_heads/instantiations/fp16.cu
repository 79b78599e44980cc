#include "backends/cuda/attention/key_heads/kernel.cuh"

namespace sparsemla::gpu::attention::key_heads {

template Status launch_attention<DType::kFloat16>(const Params&, int, const Launch&);

}  // namespace sparsemla::gpu::attention::key_heads
