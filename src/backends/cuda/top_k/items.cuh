// What a selection searches. `Items` is a thread block's share of it, numbered in the order that breaks ties:
//   Element                            what is in memory
//   Key, kLowestCompeting, key(e)      its exact place in the order, as an Order gives it
//   rough(e)                           a float that never falls as the key rises; NaN or -inf if it does not compete
//   present                            the range of items that exist; it starts within the first group
//   load(item), load_quad(item)        reads one item, or the four from it on; all are present
//   sample(fraction)                   reads the item that lies fraction / 2^32 of the way through the team's items
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/order_keys.cuh"
#include "backends/cuda/top_k/plan.h"

namespace sparsemla::gpu::selection {

template <class T, int kCount>
struct alignas(min_of(sizeof(T) * kCount, size_t{16})) Vector {
  T values[kCount];
};

inline constexpr int kQuadItems = 4;

template <class T>
using Quad = Vector<T, kQuadItems>;

// The items of each rank. Cluster sizes are powers of two.
__device__ __forceinline__ int32_t share_size(int32_t items, const Cluster& team) {
  return ((items + team.size * kShareUnit - 1) >> (31 - __clz(team.size * kShareUnit))) * kShareUnit;
}

__device__ __forceinline__ Range share_of_items(int32_t items, const Cluster& team) {
  const int32_t size = share_size(items, team);
  return {team.rank * size, min((team.rank + 1) * size, items)};
}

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
