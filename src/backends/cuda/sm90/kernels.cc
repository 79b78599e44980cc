#include "backends/backend.h"

namespace sparsemla::sm90 {

const KernelTable& kernels() {
  static const KernelTable table{};
  return table;
}

}  // namespace sparsemla::sm90
