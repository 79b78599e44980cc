// The operations of a GPU back end. Every generation has all of them.
#pragma once

#include "backends/backend.h"
#include "backends/cuda/arch/arch.h"
#include "backends/cuda/attention/dispatch.h"
#include "backends/cuda/attention/merge_attention.h"
#include "backends/cuda/cache/kernels.h"
#include "backends/cuda/cache/supports.h"
#include "backends/cuda/index_scores/dispatch.h"
#include "backends/cuda/sampling/kernels.h"
#include "backends/cuda/top_k/kernels.h"

#ifdef SPARSEMLA_EXPERIMENTAL
#include "backends/cuda/arch/experimental.h"
#endif

namespace sparsemla::gpu {

template <const Arch& kArch>
KernelTable make_kernel_table() {
  const KernelTable table{
      Kernel<AppendProblem>{.supports = cache::supports_without_values, .run = cache::append},
      Kernel<GatherProblem>{.supports = cache::supports_without_values, .run = cache::gather},
      Kernel<QuantizeQueriesProblem>{.supports = cache::supports, .run = cache::quantize_queries},
      Kernel<NormRopeProblem>{.run = cache::norm_rope},
      Kernel<CopyEntriesProblem>{.supports = cache::supports_without_values,
                                 .workspace_size = copy_entries_workspace,
                                 .run = cache::copy_entries},
      Kernel<AppendPooledProblem>{.supports = cache::supports, .run = cache::append_pooled},
      Kernel<ExpandPoolsProblem>{.run = cache::expand_pools},

      index_scores::kKernel<kArch>,

      top_k::kSelect<kArch>,
      top_k::kTopK<kArch>,
      top_k::kMergeTopK<kArch>,

      sampling::kSample<kArch>,

      attention::kKernel<kArch>,
      Kernel<MergeAttentionProblem>{.supports = attention::can_merge, .run = attention::merge_attention},
      Kernel<TraceTreeProblem>{.run = attention::trace_tree},
  };
#ifdef SPARSEMLA_EXPERIMENTAL
  return experimental::with_kernels<kArch>(table);
#else
  return table;
#endif
}

}  // namespace sparsemla::gpu
