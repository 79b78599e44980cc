// Stands in for src/backends/cuda/sm80 when SPARSEMLA_SM80 is off.
#include "backends/backend.h"

namespace sparsemla::sm80 {

const KernelTable& kernels() {
  static const KernelTable table{};
  return table;
}

}  // namespace sparsemla::sm80
