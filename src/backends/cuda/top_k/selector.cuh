// The k best items of one row, in their own order, with ties to the first.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/ptx/shared_memory.cuh"
#include "backends/cuda/top_k/compaction.cuh"
#include "backends/cuda/top_k/row_items.cuh"

namespace sparsemla::gpu::selection {

inline Grid grid_for(const Plan& plan, int32_t rows) {
  return {dim3(static_cast<unsigned>(rows * plan.team_size)), kThreads, plan.shared_bytes, plan.team_size};
}

// All threads of a cluster construct one and call one of its `select`s. Short rows are left to rank 0, and the other
// blocks retire. It awaits earlier kernels itself, as late as it can.
// A sink is called by all threads of a block as `sink(items, Kept)`.
template <class Key>
class Selector {
 public:
  // It touches no global memory.
  __device__ explicit Selector(const Plan& plan, Cluster team = Cluster::current())
      : plan_(plan), shared_(pinned_shared_storage<Storage>()), team_(team) {
    if (team_.alone()) return;
    if (threadIdx.x == 0) shared_.search.open();
    team_.sync_shared();
  }

  // The blocks that still work on the row.
  __device__ const Cluster& team() const { return team_; }
  __device__ bool retired() const { return team_.rank >= team_.size; }

  // After `select`, one block finishes the row. Only that block gets the number of all results.
  __device__ bool finishes_row() const { return team_.is_last(); }

  // After `select` on a row: how many results the whole team has.
  __device__ int32_t total() const { return total_; }

  // Free after `select` and a barrier.
  __device__ BlockScan& scan() const { return shared_.scan; }

  // Null if the plan has none.
  __device__ std::byte* sort_memory() const {
    return plan_.shared_bytes > plan_.sort_offset ? shared_at(plan_.sort_offset) : nullptr;
  }

  // kTileItems bytes that are free after `select` and a team barrier.
  __device__ std::byte* spare_memory() const { return shared_at(kTileOffset); }

  // `share_of(team)` gives this block's part of `count` items.
  template <class ShareOf, class Sink>
  __device__ int32_t select(int32_t count, int32_t wanted, const ShareOf& share_of, const Sink& sink) {
    if (count <= max(wanted, kMaxItemsAlone)) team_.size = 1;
    if (retired() || wanted == 0) return 0;
    const auto items = share_of(team_);
    const CodeTile tile(items, shared_at(kTileOffset));
    Search search(tile, shared_.search);
    const Cut cut = count <= wanted ? search.keep_all() : search.find_cut(team_, count, wanted);
    return compact(tile, search, cut, shared_.scan, [&](const Kept& kept) { sink(items, kept); });
  }

  // `maxima` is optional and holds the best value of each group.
  template <class T, class Sink>
  __device__ int32_t select(const Row<T>& row, const T* maxima, Order<T> order, int32_t wanted, const Sink& sink,
                            LinearCoder guess = {}) {
    const int32_t columns = row.columns.size();
    bool by_groups = maxima != nullptr && searches_by_groups(columns, wanted, team_.size);
    const Row<T> searched = by_groups ? Row<T>{maxima, row.groups()} : row;
    if (columns <= max(wanted, kMaxItemsAlone)) team_.size = 1;
    RowItems<T> items = RowItems<T>::of_columns(searched, order, team_, group_list());
    const CodeTile tile(items, shared_at(kTileOffset));
    Search search(tile, shared_.search, guess);
    if (retired() || wanted == 0) {
      await_input();
      return 0;
    }

    // Both rounds run the same instructions, which the second then finds in the cache.
    for (;; by_groups = false) {
      const Cut cut = columns <= wanted ? search.keep_all() : search.find_cut(team_, items.row.columns.size(), wanted);
      const int32_t results = compact(tile, search, cut, shared_.scan, [&](const Kept& kept) {
        if (by_groups) return list_groups(items, kept, cut.total);
        sink(items, kept);
      });
      total_ = team_.alone() ? results : cut.total;
      if (!by_groups || cut.total == 0) return results;
      team_.sync();
      items = RowItems<T>::of_groups(row, order, team_, group_list(), cut.total);
    }
  }

 private:
  struct Storage {
    SearchStorage<Key> search;
    BlockScan scan;
  };
  static_assert(sizeof(Storage) + 512 <= kTileOffset);

  __device__ std::byte* shared_at(int32_t offset) const { return reinterpret_cast<std::byte*>(&shared_) + offset; }
  __device__ int32_t* group_list() const { return reinterpret_cast<int32_t*>(shared_at(kListOffset)); }

  // Hands each kept group to the block that will search it.
  template <class T>
  __device__ void list_groups(const RowItems<T>& maxima, const Kept& kept, int32_t total) const {
    const auto share = static_cast<uint32_t>(share_size(total * kGroupColumns, team_)) / kGroupColumns;
#pragma unroll 1
    for (int32_t index = threadIdx.x; index < kept.count; index += kThreads) {
      const auto place = static_cast<uint32_t>(kept.first + index);
      const uint32_t rank = team_.alone() ? 0 : place / share;
      team_.shared_of(rank, group_list())[place - rank * share] = maxima.first_column + kept.item(index);
    }
  }

  const Plan& plan_;
  Storage& shared_;
  Cluster team_;
  int32_t total_ = 0;
};

}  // namespace sparsemla::gpu::selection
