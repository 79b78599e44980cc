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

}  // namespace sparsemla::gpu::selection
