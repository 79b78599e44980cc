#include "backends/backend.h"
#include "backends/cuda/common/attention/attention.h"
#include "backends/cuda/common/selection/selection.h"
#include "backends/cuda/sm80/index_scores/index_scores.h"
#include "backends/cuda/sm80/sample.h"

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
