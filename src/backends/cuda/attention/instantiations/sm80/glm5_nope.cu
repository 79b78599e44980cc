#include "backends/cuda/arch/sm80/attention_traits.cuh"
#include "backends/cuda/attention/instantiations/instantiate.cuh"

namespace sparsemla::gpu::attention {

template const FormatKernels& format_kernels<sm80::AttentionTraits, Format::kGlm5Nope>();

}  // namespace sparsemla::gpu::attention
