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

    const uint32_t end_quad = whole_end / kQuadItems;
    uint32_t batch = whole_begin / kQuadItems + threadIdx.x;
#pragma unroll 1
    for (; batch + (kInFlight - 1) * blockDim.x < end_quad; batch += kInFlight * blockDim.x) {
      load_batch<false>(first, batch, end_quad, visit);
    }
    if (batch < end_quad) load_batch<true>(first, batch, end_quad, visit);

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
    if (own.empty()) return 0;
    const uint32_t place = place_of(static_cast<uint32_t>(own.begin) / kQuadItems);
    uint32_t bits = 0;
#pragma unroll
    for (uint32_t quad = 0; quad < kThreadItems / kQuadItems; ++quad) {
      if ((quad == 1 || quad == 2 || quad == 4) && quad * kQuadItems >= own.end - own.begin) break;
      const Quad<Key> keys = quads_[place ^ quad];
#pragma unroll
      for (int index = 0; index < kQuadItems; ++index) {
        if (keys.values[index] >= lowest) bits |= 1U << (quad * kQuadItems + index);
      }
    }
    const int32_t leading = kTracksAbsent ? max(items_.present.begin - first - own.begin, 0) : 0;
    return bits & (~0U >> (kThreadItems - own.size())) & (~0U << leading);
  }

  // Once it is marked, the tile's memory stages the results.
  __device__ uint16_t* staging() const { return reinterpret_cast<uint16_t*>(quads_); }

 private:
  static constexpr int kInFlight = 16 / sizeof(Key);

  // Loads quad `batch` and those that follow at strides of a block. In a partial batch the quads from `end` on repeat
  // the one before it: under a branch, each load would wait for the last.
  template <bool kPartial, class Visit>
  __device__ void load_batch(int32_t first, uint32_t batch, uint32_t end, const Visit& visit) const {
    constexpr int kSteps = kPartial ? kInFlight - 1 : kInFlight;
    const auto quad_of = [&](int step) { return min(batch + step * blockDim.x, kPartial ? end - 1 : UINT32_MAX); };
    int32_t items[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) items[step] = first + quad_of(step) * kQuadItems;
    Quad<typename Items::Element> loaded[kSteps];
    items_.load_quads(items, loaded);
    Quad<Key> keys[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int index = 0; index < kQuadItems; ++index) keys[step].values[index] = items_.key(loaded[step].values[index]);
      quads_[kPartial ? place_of(quad_of(step)) : place_of(batch) + step * blockDim.x] = keys[step];
    }
#pragma unroll
    for (int step = 0; step < kSteps && !(kPartial && batch + step * blockDim.x >= end); ++step) {
#pragma unroll
      for (const Key key : keys[step].values) visit(key);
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
