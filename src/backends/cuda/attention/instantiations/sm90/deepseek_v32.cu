#include "backends/cuda/arch/sm90/attention_traits.cuh"
#include "backends/cuda/attention/instantiations/instantiate.cuh"

namespace sparsemla::gpu::attention {

template const FormatKernels& format_kernels<sm90::AttentionTraits, Format::kDeepseekV32>();

}  // namespace sparsemla::gpu::attention
