#include "backends/backend.h"
#include "backends/cuda/sm90/index_scores/index_scores.h"

namespace sparsemla::sm90 {

const KernelTable& kernels() {
  static const KernelTable table{
      Kernel<IndexScoresProblem>{.run = index_scores},
  };
  return table;
}

}  // namespace sparsemla::sm90
