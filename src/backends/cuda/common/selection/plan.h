// How a selection kernel is launched. It depends on shapes alone; the kernel adapts to each row's real length.
#pragma once

#include <cstdint>

#include "backends/backend.h"
#include "backends/cuda/common/score_rows.h"

namespace sparsemla::gpu::selection {

// Block sizes are multiples of 64, and a tile has at most 32 items a thread.
inline constexpr int kMinThreads = 256;
inline constexpr int kMaxThreads = 1024;
inline constexpr int kThreadItems = 32;

// Shares of a row, and tiles, are multiples of this many items.
inline constexpr int kShareUnit = 256;

// Up to here one thread block is done sooner than a team that must exchange its counts.
inline constexpr int kMaxItemsAlone = 4096;

// Long rows are searched by groups of columns first: the k best groups hold the k best columns.
inline constexpr int kGroupColumns = kScoreBlock;
inline constexpr int kMaxListedGroups = 4096;

// Shared memory holds the search's histogram, a list of groups, a tile, and the results to sort.
inline constexpr int kListOffset = 25 << 10;

// The shared memory in which k results are sorted; none if they are too many and are sorted in the output.
SPARSEMLA_PORTABLE int shared_sort_bytes(int32_t k, int entry_bytes) {
  return k <= (32 << 10) / entry_bytes ? k * entry_bytes : 0;
}

// kPortable forms no clusters and stays within 99 KiB of shared memory.
enum class Target { kPortable, kHopper };

struct Workload {
  int32_t rows = 0;
  int32_t columns = 0;
  int32_t k = 0;
  int key_bytes = 4;
  int sort_bytes = 0;  // Shared memory that the kernel wants besides.
  // The time to get the groups' maxima, as a number of items that a thread block could search instead.
  int64_t maxima_cost = 0;
};

inline constexpr int64_t kNoMaxima = INT32_MAX;

struct Plan {
  int team_size = 1;
  int threads = kMinThreads;
  bool by_groups = false;
  int32_t tile_items = 0;
  int32_t tile_offset = 0;
  int32_t sort_offset = 0;
  int32_t shared_bytes = 0;
};

// The largest team that leaves at most `blocks_a_multiprocessor` thread blocks to each multiprocessor.
int team_size_for(int32_t rows, int blocks_a_multiprocessor, Target target, int device);

Plan plan_selection(const Workload& workload, Target target, int device);

}  // namespace sparsemla::gpu::selection
