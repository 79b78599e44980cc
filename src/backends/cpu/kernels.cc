#include "backends/backend.h"

namespace sparsemla::cpu {

const KernelTable& kernels() {
  static const KernelTable table{};
  return table;
}

}  // namespace sparsemla::cpu
