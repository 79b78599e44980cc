#include "backends/backend.h"
#include "backends/cuda/top_k/selection.h"
#include "backends/cuda/attention/dispatch_sm90.h"
#include "backends/cuda/index_scores/sm90/index_scores.h"
#include "backends/cuda/sampling/sm90/sample.h"

namespace sparsemla::sm90 {

const KernelTable& kernels() {
  static const KernelTable table{
      Kernel<AttentionProblem>{.workspace_size = attention_workspace_size, .run = attention},
      Kernel<IndexScoresProblem>{.run = index_scores},
      gpu::selection::kSelect<gpu::selection::Target::kHopper, score_rows>,
      gpu::selection::kTopK<gpu::selection::Target::kHopper>,
      gpu::selection::kMergeTopK<gpu::selection::Target::kHopper>,
      Kernel<SampleProblem>{.run = sample},
  };
  return table;
}

}  // namespace sparsemla::sm90
