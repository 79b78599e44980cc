// A thread block's share of a row in global memory, as the `Items` of a search.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/order_keys.cuh"
#include "backends/cuda/top_k/items.cuh"

namespace sparsemla::gpu::selection {

// The part of an array that competes. `data` is aligned for vector loads; nothing outside `columns` is read.
template <class T>
struct Row {
  const T* data = nullptr;
  Range columns;

  // The groups that hold a competing column.
  __device__ Range groups() const {
    if (columns.empty()) return {};
    return {columns.begin / kGroupColumns, (columns.end - 1) / kGroupColumns + 1};
  }
};

// Either consecutive columns, or the columns of the listed groups.
template <class T>
struct RowItems {
  using Element = T;
  using Key = typename Order<T>::Key;
  static constexpr Key kLowestCompeting = Order<T>::kLowestCompeting;

  Row<T> row;
  Order<T> order;
  const int32_t* groups;  // In shared memory, ascending.
  Range present;
  int32_t first_column = 0;
  bool listed = false;

  __device__ static RowItems of_columns(const Row<T>& row, Order<T> order, const Cluster& team, const int32_t* groups) {
    const int32_t begin = row.columns.begin & -kGroupColumns;
    const Range share = share_of_items(row.columns.empty() ? 0 : row.columns.end - begin, team);
    const int32_t first_column = begin + share.begin;
    return {row, order, groups, {max(row.columns.begin - first_column, 0), share.size()}, first_column};
  }

  __device__ static RowItems of_groups(const Row<T>& row, Order<T> order, const Cluster& team, const int32_t* groups,
                                       int32_t total) {
    const int32_t count = share_of_items(total * kGroupColumns, team).size();
    RowItems items{row, order, groups, {}, 0, true};
    if (count == 0) return items;
    items.present = {max(row.columns.begin - items.column(0), 0),
                     count - max(items.column(count - 1) + 1 - row.columns.end, 0)};
    return items;
  }

  __device__ int32_t column(uint32_t item) const {
    return listed ? groups[item / kGroupColumns] * kGroupColumns + item % kGroupColumns : first_column + item;
  }

  __device__ Key key(T value) const { return order.key(value); }
  __device__ float rough(T value) const { return order.rough(value); }
  __device__ T load(int32_t item) const { return row.data[column(item)]; }

  // Not for listed groups.
  __device__ T sample(uint32_t fraction) const {
    return row.data[row.columns.begin + __umulhi(fraction, row.columns.size())];
  }

  __device__ Quad<T> load_quad(int32_t item) const {
    return *reinterpret_cast<const Quad<T>*>(row.data + column(item));
  }
};

}  // namespace sparsemla::gpu::selection
