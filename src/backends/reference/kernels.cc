#include "backends/reference/kernels.h"

namespace sparsemla::reference {
namespace {

Status trace_tree(const TraceTreeProblem& problem, const Launch& /*launch*/) {
  for (int32_t row = 0; row < problem.rows; ++row) trace_tree_row(problem, row);
  return {};
}

}  // namespace

const KernelTable& kernels() {
  static const KernelTable table{
      Kernel<AppendProblem>{.run = append},
      Kernel<GatherProblem>{.run = gather},
      Kernel<QuantizeQueriesProblem>{.run = quantize_queries},
      Kernel<NormRopeProblem>{.run = norm_rope},
      Kernel<CopyEntriesProblem>{.workspace_size = copy_entries_workspace, .run = copy_entries},
      Kernel<AppendPooledProblem>{.run = append_pooled},
      Kernel<ExpandPoolsProblem>{.run = expand_pools},
      Kernel<IndexScoresProblem>{.workspace_size = index_scores_workspace, .run = index_scores},
      Kernel<SelectProblem>{.workspace_size = select_workspace, .run = select},
      Kernel<MergeTopKProblem>{.workspace_size = merge_top_k_workspace, .run = merge_top_k},
      Kernel<TopKProblem>{.workspace_size = top_k_workspace, .run = top_k},
      Kernel<GroupedAttentionProblem>{.run = attention},
      Kernel<MergeAttentionProblem>{.run = merge_attention},
      Kernel<SampleProblem>{.workspace_size = sample_workspace, .run = sample},
      Kernel<TraceTreeProblem>{.run = trace_tree},
  };
  return table;
}

}  // namespace sparsemla::reference
