#include <cstring>

#include "backends/reference/kernels.h"

namespace sparsemla::reference {
namespace {

// In the workspace, an entry's keys and values lie side by side.
void copy_heads(const CopyEntriesProblem& problem, CopyPass pass, int32_t row, EntryCopy staged) {
  const Entry from = problem.cache.slot_entry(problem.sources[row]);
  const Entry to = problem.cache.slot_entry(problem.destinations[row]);
  int32_t offset = 0;
  const auto copy = [&](const CacheView& cache) {
    const int32_t bytes = cache.layout.quantized.bytes() + cache.layout.plain.bytes();
    std::memmove(pass == CopyPass::kToWorkspace ? staged.to.row + offset : cache.row(to),
                 pass == CopyPass::kFromWorkspace ? staged.from.row + offset : cache.row(from), bytes);
    offset += bytes;
  };
  for (int32_t head = 0; head < problem.key_heads.count; ++head) {
    copy(problem.key_heads.keys_of(problem.cache, head));
    copy(problem.key_heads.values_of(problem.cache, head));
  }
}

}  // namespace

void copy_entry(const CopyEntriesProblem& problem, CopyPass pass, std::byte* workspace, int32_t row) {
  const EntryCopy copy = problem.copy(pass, workspace, row, problem.sources[row], problem.destinations[row]);
  if (!copy.valid()) return;
  if (problem.key_heads.given()) return copy_heads(problem, pass, row, copy);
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
