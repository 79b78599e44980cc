#include "backends/backend.h"

namespace sparsemla::sm80 {

const KernelTable& kernels() {
  static const KernelTable table{};
  return table;
}

}  // namespace sparsemla::sm80
