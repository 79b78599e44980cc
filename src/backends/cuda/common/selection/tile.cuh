// A tile of keys in shared memory. A larger share of a row is loaded again, tile by tile, for each pass.
#pragma once

#include <cstdint>

#include "backends/cuda/common/selection/plan.h"
#include "backends/cuda/common/team.cuh"

namespace sparsemla::gpu::selection {

template <class T, int kCount>
struct alignas(min_of(sizeof(T) * kCount, size_t{16})) Vector {
  T values[kCount];
};

// Items move four at a time.
inline constexpr int kQuadItems = 4;

template <class T>
using Quad = Vector<T, kQuadItems>;

// The items of each rank. Team sizes are powers of two.
__device__ __forceinline__ int32_t share_size(int32_t items, const Team& team) {
  return ((items + team.size * kShareUnit - 1) >> (31 - __clz(team.size * kShareUnit))) * kShareUnit;
}

__device__ __forceinline__ Range share_of_items(int32_t items, const Team& team) {
  const int32_t size = share_size(items, team);
  return {team.rank * size, min((team.rank + 1) * size, items)};
}

// `Items` is a thread block's share of what is searched, numbered in the order that breaks ties. It has:
//   Key, kLowestCompeting, kIdleBits   as an Order has
//   present                            the range of items that exist; it starts within the first group
//   Element, key(element)              what is in memory, and its key
//   load(item), load_quads(items, to)  reads one item, or the four from each of `items` on; all are present
template <class Items>
class Tile {
 public:
  using Key = typename Items::Key;

  // Where every key competes, the worst key alone cannot mark an item as absent.
  static constexpr bool kTracksAbsent = Items::kLowestCompeting == 0;

  __device__ Tile(const Items& items, void* shared, int32_t capacity)
      : items_(items), quads_(static_cast<Quad<Key>*>(shared)), capacity_(capacity) {}

  __device__ int32_t capacity() const { return capacity_; }
  __device__ int32_t end() const { return items_.present.end; }
  __device__ bool holds_all() const { return end() <= capacity_; }

  // How many keys of all tiles stand for no item.
  __device__ int32_t absent() const { return round_up(end(), kQuadItems) - items_.present.size(); }

  // Loads the tile that starts at item `first`, and shows each key to `visit` in one thread.
  template <class Visit>
  __device__ void load(int32_t first, const Visit& visit) const {
    // A few items at both ends fill no whole quad. They go one a thread.
    const Range present{max(items_.present.begin - first, 0), items_from(first)};
    const uint32_t whole_begin = (present.begin + kQuadItems - 1) & -kQuadItems;
    const uint32_t whole_end = max(present.end & -kQuadItems, whole_begin);
    const uint32_t odd = threadIdx.x < whole_begin ? threadIdx.x : threadIdx.x - whole_begin + whole_end;
    typename Items::Element element{};
    if (present.contains(odd)) element = items_.load(first + odd);

    load_quads(first, whole_begin / kQuadItems, whole_end / kQuadItems, visit);

    if (odd / kQuadItems >= quads_from(first)) return;
    const Key key = present.contains(odd) ? items_.key(element) : 0;
    quads_[place_of(odd / kQuadItems)].values[odd % kQuadItems] = key;
    visit(key);
  }

  // Shows each key of the loaded tile to `visit` in one thread. A barrier comes first.
  template <class Visit>
  __device__ void revisit(int32_t first, const Visit& visit) const {
    const uint32_t quads = quads_from(first);
    const Quad<Key>* next = quads_ + place_of(threadIdx.x);
#pragma unroll 2
    for (uint32_t quad = threadIdx.x; quad < quads; quad += blockDim.x, next += blockDim.x) {
      const Quad<Key> keys = *next;
#pragma unroll
      for (const Key key : keys.values) visit(key);
    }
  }

  // The consecutive items of the tile that this thread marks: up to 32, counted from the tile's start.
  __device__ Range own_items(int32_t first) const {
    const uint32_t quads = quads_from(first);
    const int32_t size = kQuadItems << ((quads > blockDim.x) + (quads > 2 * blockDim.x) + (quads > 4 * blockDim.x));
    const auto begin = static_cast<int32_t>(threadIdx.x) * size;
    return {begin, min(begin + size, items_from(first))};
  }

  // Bit i tells whether item `own.begin + i` has at least that key. Other threads loaded it: a barrier comes first.
  __device__ uint32_t at_least(int32_t first, Range own, Key lowest) const {
    uint32_t bits = 0;
    if (own.empty()) return 0;
#pragma unroll 2
    for (int32_t quad = (own.end - 1) / kQuadItems; quad >= own.begin / kQuadItems; --quad) {
      const Quad<Key> keys = quads_[place_of(quad)];
#pragma unroll
      for (int index = kQuadItems - 1; index >= 0; --index) bits = 2 * bits + (keys.values[index] >= lowest ? 1 : 0);
    }
    if (!kTracksAbsent) return bits;
    const int32_t leading = max(items_.present.begin - first - own.begin, 0);
    return bits & (~0U >> (kThreadItems - own.size())) & (~0U << leading);
  }

  // Once it is marked, the tile's memory stages the results.
  __device__ uint16_t* staging() const { return reinterpret_cast<uint16_t*>(quads_); }

 private:
  template <class Visit>
  __device__ void load_quads(int32_t first, uint32_t begin, uint32_t end, const Visit& visit) const {
    constexpr int kInFlight = 16 / sizeof(Key);
#pragma unroll 1
    for (uint32_t batch = begin + threadIdx.x; batch < end; batch += kInFlight * blockDim.x) {
      int32_t items[kInFlight];
#pragma unroll
      for (int step = 0; step < kInFlight; ++step)
        items[step] = first + min(batch + step * blockDim.x, end - 1) * kQuadItems;
      Quad<typename Items::Element> loaded[kInFlight];
      items_.load_quads(items, loaded);
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) {
        Quad<Key> keys;
#pragma unroll
        for (int index = 0; index < kQuadItems; ++index) keys.values[index] = items_.key(loaded[step].values[index]);
        if (batch + step * blockDim.x >= end) continue;
        quads_[place_of(batch) + step * blockDim.x] = keys;
#pragma unroll
        for (const Key key : keys.values) visit(key);
      }
    }
  }

  // Neither consecutive quads nor every second, fourth or eighth share banks. It repeats every 64 quads.
  __device__ static uint32_t place_of(uint32_t quad) { return quad ^ (quad / 8 % 8); }

  __device__ int32_t items_from(int32_t first) const { return min(end() - first, capacity_); }

  __device__ uint32_t quads_from(int32_t first) const {
    return static_cast<uint32_t>(items_from(first) + kQuadItems - 1) / kQuadItems;
  }

  const Items& items_;
  Quad<Key>* quads_;
  int32_t capacity_;
};

}  // namespace sparsemla::gpu::selection
