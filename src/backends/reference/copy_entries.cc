#include <cstring>

#include "backends/reference/kernels.h"

namespace sparsemla::reference {

void copy_entry(const CopyEntriesProblem& problem, CopyPass pass, std::byte* workspace, int32_t row) {
  const EntryCopy copy = problem.copy(pass, workspace, row, problem.sources[row], problem.destinations[row]);
  if (!copy.valid()) return;
  std::memmove(copy.to.row, copy.from.row, problem.row_bytes);
  if (copy.to.scales != nullptr && copy.from.scales != nullptr) {
    std::memmove(copy.to.scales, copy.from.scales, problem.scale_bytes);
  }
}

Status copy_entries(const CopyEntriesProblem& problem, const Launch& launch) {
  for (const CopyPass pass : problem.passes()) {
    for (int32_t row = 0; row < problem.rows; ++row) copy_entry(problem, pass, launch.workspace, row);
  }
  return {};
}

}  // namespace sparsemla::reference
