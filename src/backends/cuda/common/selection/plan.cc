#include "backends/cuda/common/selection/plan.h"

#include <algorithm>

#include "backends/cuda/common/device.h"

namespace sparsemla::gpu::selection {
namespace {

// The barriers and exchanges of a second search take as long as this many items of one thread block.
constexpr int64_t kSecondSearchCost = 12288;

constexpr int kPortableSharedBytes = 99 << 10;

int32_t share_of(int32_t items, int team_size) { return round_up(ceil_div(items, team_size), kShareUnit); }

}  // namespace

int team_size_for(int32_t rows, int blocks_a_multiprocessor, Target target, int device) {
  if (target == Target::kPortable) return 1;
  const int multiprocessors = device_info(device).multiprocessors;
  // A cluster lies within one of at most 8 processing clusters, and only 8 blocks are promised on every device.
  int size = multiprocessors >= 8 * 16 ? 16 : 8;
  while (size > 1 && rows * size > multiprocessors * blocks_a_multiprocessor) size /= 2;
  return size;
}

Plan plan_selection(const Workload& workload, Target target, int device) {
  const DeviceInfo& info = device_info(device);
  Plan plan{.team_size = workload.columns <= kMaxItemsAlone ? 1 : team_size_for(workload.rows, 1, target, device)};
  const int shared_limit = target == Target::kPortable ? kPortableSharedBytes : info.shared_bytes_per_block;
  const auto largest_tile = [&](int tile_offset) {
    const int free_bytes = shared_limit - tile_offset - workload.sort_bytes;
    return std::min(free_bytes / workload.key_bytes / kShareUnit * kShareUnit, kMaxThreads * kThreadItems);
  };

  const int32_t direct = share_of(workload.columns, plan.team_size);
  const int32_t groups = share_of(ceil_div(workload.columns, kGroupColumns), plan.team_size);
  const int32_t listed = share_of(workload.k * kGroupColumns, plan.team_size);
  const int64_t direct_cost = direct > largest_tile(kListOffset) ? 2 * direct : direct;
  plan.by_groups = workload.k <= kMaxListedGroups && listed < direct &&
                   workload.maxima_cost + groups + listed + kSecondSearchCost < direct_cost;

  const int32_t alone = share_of(std::clamp(workload.columns, 1, kMaxItemsAlone), 1);
  const int32_t items = std::max(plan.by_groups ? std::max(groups, listed) : direct, alone);
  const int32_t list_entries = plan.by_groups ? std::max(listed, alone) / kGroupColumns : 0;
  plan.tile_offset = kListOffset + round_up(list_entries * static_cast<int>(sizeof(int32_t)), 128);
  plan.tile_items = std::min(items, largest_tile(plan.tile_offset));
  plan.threads = std::clamp(round_up(plan.tile_items / (kThreadItems / 2), 64), kMinThreads, kMaxThreads);
  plan.sort_offset = plan.tile_offset + plan.tile_items * workload.key_bytes;
  plan.shared_bytes = plan.sort_offset + workload.sort_bytes;
  return plan;
}

}  // namespace sparsemla::gpu::selection
