#include "backends/cuda/top_k/plan.h"

#include <algorithm>

#include "backends/cuda/runtime/launcher.h"

namespace sparsemla::gpu::selection {

int team_size_for(int32_t rows, const Arch& arch, int device) {
  if (!arch.has_clusters) return 1;
  const int sm_count = device_info(device).sm_count;
  int size = kMaxClusterSize;
  while (size > 1 && rows * size > sm_count) size /= 2;
  return size;
}

Plan plan_selection(const Workload& workload, const Arch& arch, int device) {
  Plan plan{.team_size = workload.columns <= kMaxItemsAlone ? 1 : team_size_for(workload.rows, arch, device)};
  while (plan.team_size > 1 && workload.columns <= plan.team_size * (kMaxItemsAlone / 4)) plan.team_size /= 2;
  // Blocks that follow another kernel fill an SM two at a time, so whole rows would leave some idle.
  const bool all_fit_in_pairs = arch.has_clusters && workload.rows <= device_info(device).sm_count;
  if (plan.team_size == 1 && all_fit_in_pairs && workload.columns > 2 * kMaxItemsAlone) plan.team_size = 2;
  plan.by_groups = workload.has_maxima && searches_by_groups(workload.columns, workload.k, plan.team_size);

  // One block may have to list all groups, if the stream's context cannot run a cluster.
  const int32_t listed = round_up(workload.k, kShareUnit / kGroupColumns);
  const int32_t list_bytes = plan.by_groups ? listed * static_cast<int>(sizeof(int32_t)) : 0;
  const int32_t staged_bytes = round_up(std::min(workload.k, kTileItems), 8) * static_cast<int>(sizeof(uint16_t));
  plan.sort_offset = std::max(kListOffset + list_bytes, kTileOffset + staged_bytes);
  plan.shared_bytes = plan.sort_offset + workload.sort_bytes;
  return plan;
}

}  // namespace sparsemla::gpu::selection
