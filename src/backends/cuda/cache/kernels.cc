#include "backends/cuda/cache/kernels.h"

namespace sparsemla::gpu::rowwise {

const KernelTable& kernels() {
  static const KernelTable table{
      Kernel<AppendProblem>{.run = append},
      Kernel<GatherProblem>{.run = gather},
      Kernel<QuantizeQueriesProblem>{.run = quantize_queries},
      Kernel<AppendPooledProblem>{.run = append_pooled},
      Kernel<ExpandPoolsProblem>{.run = expand_pools},
      Kernel<MergeAttentionProblem>{.run = merge_attention},
      Kernel<TraceTreeProblem>{.run = trace_tree},
  };
  return table;
}

}  // namespace sparsemla::gpu::rowwise
