// The input of a search. `Items` is one CTA's slice of it, numbered in the order that breaks ties. It provides:
//   Element                         the type in memory
//   Key, key(e)                     an element's exact order key (primitives/order_keys.cuh)
//   kLowestEligible                 the lowest key that may be selected
//   approx(e)                       a float that never falls as the key rises; NaN or -inf if `e` is not eligible
//   present                         the range of items that exist; it starts within the first group
//   load(item), load_quad(item)     reads one item, or four consecutive ones, which must be present
//   sample(fraction)                reads the item that lies fraction / 2^32 of the way through the cluster's items
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/order_keys.cuh"
#include "backends/cuda/top_k/plan.h"

namespace sparsemla::gpu::top_k {

template <class T, int kCount>
struct alignas(min_of(sizeof(T) * kCount, size_t{16})) Vector {
  T values[kCount];
};

inline constexpr int kQuadItems = 4;

template <class T>
using Quad = Vector<T, kQuadItems>;

// The number of items that each CTA of the cluster takes. Cluster sizes are powers of two.
__device__ __forceinline__ int32_t slice_size(int32_t items, const Cluster& cluster) {
  return ((items + cluster.size * kSliceUnit - 1) >> (31 - __clz(cluster.size * kSliceUnit))) * kSliceUnit;
}

__device__ __forceinline__ Range slice_of_items(int32_t items, const Cluster& cluster) {
  const int32_t size = slice_size(items, cluster);
  return {cluster.rank * size, min((cluster.rank + 1) * size, items)};
}

// The columns to select from. `data` is aligned for vector loads; nothing outside `columns` is read.
template <class T>
struct Row {
  const T* data = nullptr;
  Range columns;

  // The groups that overlap `columns`.
  __device__ Range groups() const {
    if (columns.empty()) return {};
    return {columns.begin / kGroupColumns, (columns.end - 1) / kGroupColumns + 1};
  }
};

// The `Items` of a row in global memory: either consecutive columns, or the columns of the listed groups.
template <class T>
struct RowItems {
  using Element = T;
  using Key = typename Order<T>::Key;
  static constexpr Key kLowestEligible = Order<T>::kLowestEligible;

  Row<T> row;
  Order<T> order;
  const int32_t* groups;  // In shared memory, ascending.
  Range present;
  int32_t first_column = 0;
  bool listed = false;

  __device__ static RowItems of_columns(const Row<T>& row, Order<T> order, const Cluster& cluster,
                                        const int32_t* groups) {
    const int32_t begin = row.columns.begin & -kGroupColumns;
    const Range slice = slice_of_items(row.columns.empty() ? 0 : row.columns.end - begin, cluster);
    const int32_t first_column = begin + slice.begin;
    return {row, order, groups, {max(row.columns.begin - first_column, 0), slice.size()}, first_column};
  }

  __device__ static RowItems of_groups(const Row<T>& row, Order<T> order, const Cluster& cluster, const int32_t* groups,
                                       int32_t total) {
    const int32_t count = slice_of_items(total * kGroupColumns, cluster).size();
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
  __device__ float approx(T value) const { return order.approx(value); }
  __device__ T load(int32_t item) const { return row.data[column(item)]; }

  // Not for listed groups.
  __device__ T sample(uint32_t fraction) const {
    return row.data[row.columns.begin + __umulhi(fraction, row.columns.size())];
  }

  __device__ Quad<T> load_quad(int32_t item) const {
    return *reinterpret_cast<const Quad<T>*>(row.data + column(item));
  }
};

}  // namespace sparsemla::gpu::top_k
