#include "sparsemla/copy_entries.h"

#include <algorithm>

#include "ops/cache_checks.h"
#include "ops/dispatch.h"
#include "ops/key_head_checks.h"

namespace sparsemla {
namespace ops {
namespace {

void measure_entry(const Layout& layout, CopyEntriesProblem& problem) {
  const auto& [quantized, plain, scales, value_width] = layout;
  const bool in_row = scales.place == ScalePlace::kInRow;
  problem.row_bytes = std::max(
      {quantized.offset + quantized.bytes(), plain.offset + plain.bytes(), in_row ? scales.offset + scales.bytes : 0});
  problem.scale_bytes = in_row ? 0 : scales.bytes;
  if (!problem.key_heads.given()) return;
  const int32_t element_bytes = problem.row_bytes / layout.width();
  problem.row_bytes = problem.key_heads.count * (layout.width() + value_width) * element_bytes;
}

bool describe(Checker& check, const CopyEntriesArgs& args, CopyEntriesProblem& problem) {
  problem.cache = check_cache_with_heads(check, "cache", args.cache, problem.key_heads);
  check.mark_written(args.cache.data);
  check.mark_written(args.cache.scales);
  check.mark_written(args.cache.values);
  measure_entry(problem.cache.layout, problem);

  Axis rows = Axis::rows();
  problem.sources = check.input("sources", args.sources, DType::kInt32, {rows}).pointer<const int32_t>();
  problem.destinations = check.input("destinations", args.destinations, DType::kInt32, {rows}).pointer<const int32_t>();
  problem.rows = rows.size;
  problem.disjoint = args.disjoint;
  check.require(problem.workspace_bytes() <= kWorkspaceLimit, "sources names ", problem.rows, " entries of ",
                problem.row_bytes + problem.scale_bytes, " bytes, but without disjoint the limit is ",
                kWorkspaceLimit >> 20, " MiB in all");
  return problem.rows > 0;
}

constexpr Operation kCopyEntries("copy_entries", describe);

}  // namespace
}  // namespace ops

Status copy_entries(const CopyEntriesArgs& args, const Execution& execution) {
  return ops::kCopyEntries.run(args, execution);
}

Status workspace_size(const CopyEntriesArgs& args, Backend backend, size_t& bytes) {
  return ops::kCopyEntries.workspace_size(args, backend, bytes);
}

}  // namespace sparsemla
