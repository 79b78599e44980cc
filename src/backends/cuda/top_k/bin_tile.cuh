// The bins of up to kTileItems items in shared memory, one byte each. A longer slice is binned again for each pass.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/top_k/histogram.cuh"
#include "backends/cuda/top_k/items.cuh"

namespace sparsemla::gpu::top_k {

// One bit for each of a thread's 16, 32 or 64 consecutive items of the tile.
struct ItemMask {
  int32_t offset = 0;  // Of the first, within the tile.
  uint32_t low = 0;
  uint32_t high = 0;

  __device__ int32_t count() const { return __popc(low) + __popc(high); }

  // Writes `first` plus the offset of each masked item, ascending.
  template <class T>
  __device__ void list(int32_t first, T* next) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll 1
      for (uint32_t bits = half == 0 ? low : high; bits != 0; bits &= bits - 1) {
        *next++ = static_cast<T>(first + offset + 32 * half + __ffs(static_cast<int>(bits)) - 1);
      }
    }
  }
};

// Permutes 16-byte pieces, so that threads that read them at a stride of 32 or 64 bytes have no bank conflicts.
__device__ __forceinline__ uint32_t swizzled(uint32_t offset) { return offset ^ (offset >> 3 & 0x70); }

// Shifts the top bit of each of four bytes into `bits`. The multiplication makes them adjacent.
__device__ __forceinline__ uint32_t push_top_bits(uint32_t bits, uint32_t bytes) {
  return __funnelshift_l((bytes & 0x80808080) * 0x00204081, bits, 4);
}

template <class Items>
class BinTile {
 public:
  using Element = typename Items::Element;
  using Key = typename Items::Key;

  __device__ BinTile(const Items& items, std::byte* shared)
      : items_(items), bins_(reinterpret_cast<uint8_t*>(shared)) {}

  __device__ const Items& items() const { return items_; }
  __device__ int32_t end() const { return items_.present.end; }
  __device__ bool holds_all() const { return end() <= kTileItems; }

  // Bins the tile that starts at item `first`, and calls `visit(bin)` for each item, and for some absent ones with bin
  // 0. All threads call `get_binner` once, while their first loads are in flight.
  template <class GetBinner, class Visit>
  __device__ void assign_bins(int32_t first, const GetBinner& get_binner, const Visit& visit) const {
    // The few items at both ends that fill no whole quad are loaded singly, one to a thread.
    const Range present = present_from(first);
    const uint32_t begin = (present.begin + kQuadItems - 1) & -kQuadItems;
    const uint32_t end = max(present.end & -kQuadItems, begin);
    const auto odd = static_cast<int32_t>(threadIdx.x < begin ? threadIdx.x : threadIdx.x - begin + end);

    // Quads from `end` on repeat the one before it.
    const auto load = [&](uint32_t offset) { return items_.load_quad(first + min(offset, end - kQuadItems)); };
    uint32_t offset = begin + threadIdx.x * kQuadItems;
    Quad<Element> quads[kQuadsInFlight] = {};
    if (begin < end) {
#pragma unroll
      for (int step = 0; step < kQuadsInFlight; ++step) quads[step] = load(offset + step * kStepItems);
    }
    Element element{};
    if (present.contains(odd)) element = items_.load(first + odd);
    const LinearBinner binner = get_binner();

    constexpr uint32_t kBatchItems = kQuadsInFlight * kStepItems;
#pragma unroll 1
    for (; offset + kBatchItems < end; offset += kBatchItems) {
#pragma unroll
      for (int step = 0; step < kQuadsInFlight; ++step) {
        bin_quad(quads[step], binner, &bin(offset) + step * kStepItems, visit);
        quads[step] = load(offset + kBatchItems + step * kStepItems);
      }
    }
#pragma unroll
    for (int step = 0; step < kQuadsInFlight && offset + step * kStepItems < end; ++step) {
      bin_quad(quads[step], binner, &bin(offset) + step * kStepItems, visit);
    }
    if (odd >= present.end) return;
    const uint32_t value = odd >= present.begin ? binner.bin(items_.approx(element)) : 0;
    bin(odd) = static_cast<uint8_t>(value);
    visit(value);
  }

  // The slower way, for any binner and with few registers.
  template <class BinOf, class Visit>
  __device__ void assign_bins_scalar(int32_t first, const BinOf& bin_of, const Visit& visit) const {
    if (threadIdx.x < present_from(first).begin) bin(threadIdx.x) = 0;
    for_each(first, [&](int32_t offset, const Element& element, bool is_repeat) {
      const uint32_t value = bin_of(element);
      bin(offset) = static_cast<uint8_t>(value);
      visit(is_repeat ? 0 : value);
    });
  }

  // Calls `visit(offset, element, is_repeat)` for the tile's items. Threads that run out repeat the last one: under a
  // branch, each load would wait for the one before it.
  template <class Visit>
  __device__ void for_each(int32_t first, const Visit& visit) const {
    constexpr int kInFlight = 32 / sizeof(Key);
    const Range present = present_from(first);
#pragma unroll 1
    for (int32_t batch = present.begin + threadIdx.x; batch < present.end; batch += kInFlight * kThreads) {
      const auto offset_of = [&](int step) { return min(batch + step * kThreads, present.end - 1); };
      Element elements[kInFlight];
#pragma unroll
      for (int step = 0; step < kInFlight; ++step) elements[step] = items_.load(first + offset_of(step));
#pragma unroll
      for (int step = 0; step < kInFlight; ++step)
        visit(offset_of(step), elements[step], batch + step * kThreads >= present.end);
    }
  }

  __device__ uint8_t& bin(uint32_t offset) const { return bins_[swizzled(offset)]; }

  __device__ ItemMask mask_above(int32_t first, uint32_t bin) const {
    return mask_where(first, [&](uint32_t bins) { return bins + (kBins - 1 - bin) * kEachByte; });
  }

  __device__ ItemMask mask_equal(int32_t first, uint32_t bin) const {
    ItemMask mask = mask_where(first, [&](uint32_t bins) { return kBins * kEachByte - (bins ^ bin * kEachByte); });
    if (threadIdx.x == 0) mask.low &= ~0U << present_from(first).begin;
    return mask;
  }

  // Once the masks are taken, the tile's memory stages the results.
  __device__ uint16_t* staging() const { return reinterpret_cast<uint16_t*>(bins_); }

 private:
  static constexpr uint32_t kEachByte = 0x01010101;
  static constexpr int kQuadsInFlight = 16 / sizeof(Key);
  static constexpr int kStepItems = kThreads * kQuadItems;

  __device__ Range present_from(int32_t first) const {
    return {max(items_.present.begin - first, 0), min(end() - first, kTileItems)};
  }

  template <class Visit>
  __device__ void bin_quad(const Quad<Element>& quad, LinearBinner binner, uint8_t* to, const Visit& visit) const {
    uint32_t bins = 0;
#pragma unroll
    for (int index = 0; index < kQuadItems; ++index) {
      const uint32_t value = binner.bin(items_.approx(quad.values[index]));
      bins += value << 8 * index;
      visit(value);
    }
    *reinterpret_cast<uint32_t*>(to) = bins;
  }

  // `test` takes four bins and answers in the top bit of each byte. Stale bytes past the end carry only upward.
  template <class Test>
  __device__ ItemMask mask_where(int32_t first, const Test& test) const {
    const int32_t items = present_from(first).end;
    const int32_t size = items > 32 * kThreads ? 64 : items > 16 * kThreads ? 32 : 16;
    ItemMask mask{.offset = static_cast<int32_t>(threadIdx.x) * size};
    const int32_t own = items - mask.offset;
    if (own <= 0) return mask;
    const auto sixteen_from = [&](uint32_t offset) {
      const uint4 bins = *reinterpret_cast<const uint4*>(&bin(mask.offset + offset));
      uint32_t bits = 0;
      for (const uint32_t word : {bins.w, bins.z, bins.y, bins.x}) bits = push_top_bits(bits, test(word));
      return bits;
    };
    mask.low = sixteen_from(0);
    if (size > 16) mask.low |= sixteen_from(16) << 16;
    if (size > 32) mask.high = sixteen_from(32) | sixteen_from(48) << 16;
    const uint64_t present = ~uint64_t{0} >> max(64 - own, 0);
    return {mask.offset, mask.low & static_cast<uint32_t>(present), mask.high & static_cast<uint32_t>(present >> 32)};
  }

  const Items& items_;
  uint8_t* bins_;
};

}  // namespace sparsemla::gpu::top_k
