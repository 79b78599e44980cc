#include "backends/backend.h"
#include "backends/cuda/attention/dispatch.h"
#include "backends/cuda/top_k/selection.h"
#include "backends/cuda/index_scores/sm80/index_scores.h"
#include "backends/cuda/sampling/sm80/sample.h"

namespace sparsemla::sm80 {

struct AttentionArch;

const KernelTable& kernels() {
  static const KernelTable table{
      gpu::attention::kKernel<gpu::attention::find_variants<AttentionArch>>,
      Kernel<IndexScoresProblem>{.run = index_scores},
      gpu::selection::kSelect<gpu::selection::Target::kPortable, score_rows>,
      gpu::selection::kTopK<gpu::selection::Target::kPortable>,
      gpu::selection::kMergeTopK<gpu::selection::Target::kPortable>,
      Kernel<SampleProblem>{.run = sample},
  };
  return table;
}

}  // namespace sparsemla::sm80
