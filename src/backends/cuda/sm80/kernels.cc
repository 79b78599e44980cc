#include "backends/backend.h"
#include "backends/cuda/sm80/index_scores/index_scores.h"

namespace sparsemla::sm80 {

const KernelTable& kernels() {
  static const KernelTable table{
      Kernel<IndexScoresProblem>{.run = index_scores},
  };
  return table;
}

}  // namespace sparsemla::sm80
