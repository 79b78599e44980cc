// Stream compaction by one warp. It marks items as it reads them, a quad to a byte. Once that has filled its shared
// memory, each lane takes a run of consecutive items, so that one prefix sum orders them all.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/top_k/sm90/warp_items.cuh"

namespace sparsemla::gpu::top_k::sm90 {

class ItemMarks {
 public:
  static constexpr int kWords = kWarpSize * kWarpSize;
  static constexpr int kItems = kWords * sizeof(uint32_t) * kQuadItems;

  __device__ __forceinline__ ItemMarks(uint32_t* shared, int lane) : words_(shared), lane_(lane) {}

  // The low half of a byte marks the kept items, and the high half the tied ones. `marks_of(value)` is 1, 16 or 0. As
  // floats they add up in the FMA pipe, which is twice as fast as that for integers.
  template <class MarksOf>
  __device__ __forceinline__ void mark(int32_t first_item, const Batch& batch, const MarksOf& marks_of) const {
    constexpr int kRunQuads = kRunItems / (kWarpSize * kQuadItems);
#pragma unroll
    for (int index = 0; index < Batch::kQuads; ++index) {
      const float4& quad = batch.quads[index];
      const float low = fmaf(marks_of(quad.y), 2, marks_of(quad.x) + 0x1p23F);
      const float marks = fmaf(marks_of(quad.w), 8, fmaf(marks_of(quad.z), 4, low));
      const uint32_t run = first_item % kItems / kRunItems + index / kRunQuads;
      const uint32_t byte = index % kRunQuads * kWarpSize + lane_;
      reinterpret_cast<uint8_t*>(words_ + run * kWarpSize)[byte ^ run % 16 * 8] = __float_as_uint(marks);
    }
  }

  // These two follow a __syncwarp, for marks of the items `marked`. Keeps the first `ties` tied items, and returns
  // how many there are. If it `filters`, only those count that pass `test(item)`.
  template <class Test>
  __device__ __forceinline__ int32_t keep_ties(Range marked, int32_t ties, bool filters, const Test& test) const {
    int32_t own = 0;
#pragma unroll 1
    for (int index = 0; index < own_words(marked); ++index) {
#pragma unroll 1
      for (uint32_t rest = filters ? word(index) & ~kKept : 0; rest != 0; rest &= rest - 1) {
        const int bit = __ffs(static_cast<int>(rest)) - 1;
        if (!test(first_of_run(marked) + index * kWordItems + bit / 8 * kQuadItems + bit % kQuadItems))
          word(index) ^= 1U << bit;
      }
      own += __popc(word(index) & ~kKept);
    }
    __syncwarp();
    ties -= warp_prefix_sum(own) - own;
#pragma unroll 1
    for (int index = 0; index < own_words(marked) && ties > 0; ++index) {
      uint32_t tied = word(index) & ~kKept;
      while (__popc(tied) > ties) tied ^= 0x80000000 >> __clz(static_cast<int>(tied));
      ties -= __popc(tied);
      word(index) |= tied >> kQuadItems;
    }
    __syncwarp();
    return warp_sum(own);
  }

  // Calls `visit(rank, item)` for the kept items, unless they are more than `room`. Returns the number of calls.
  template <class Visit>
  __device__ __forceinline__ int32_t for_each_kept(Range marked, int32_t room, const Visit& visit) const {
    constexpr int kPairs = kWarpSize / 2;
    uint32_t kept[kPairs];
    int32_t own = 0;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const uint2 words = *reinterpret_cast<const uint2*>(&word(2 * pair));
      const auto joined = [](uint32_t marks) { return (marks & kKept) | (marks & kKept) >> kQuadItems; };
      kept[pair] = own_words(marked) > 0 ? __byte_perm(joined(words.x), joined(words.y), 0x6420) : 0;
      own += __popc(kept[pair]);
    }
    const int32_t total = warp_sum(own);
    if (total > room) return 0;
    int32_t rank = warp_prefix_sum(own) - own;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
#pragma unroll 1
      for (uint32_t rest = kept[pair]; rest != 0; rest &= rest - 1)
        visit(rank++, first_of_run(marked) + pair * 2 * kWordItems + __popc(~rest & (rest - 1)));
      __syncwarp();
    }
    return total;
  }

 private:
  static constexpr uint32_t kKept = 0x0F0F0F0F;
  static constexpr int kWordItems = sizeof(uint32_t) * kQuadItems;
  static constexpr int kRunItems = kItems / kWarpSize;

  __device__ __forceinline__ int32_t first_of_run(Range marked) const { return marked.begin + lane_ * kRunItems; }
  __device__ __forceinline__ int own_words(Range marked) const {
    return first_of_run(marked) < marked.end ? kWarpSize : 0;
  }

  // Of the lane's run. Pairs of words are permuted against bank conflicts.
  __device__ __forceinline__ uint32_t& word(int index) const {
    return words_[lane_ * kWarpSize + (index ^ lane_ % 16 * 2)];
  }

  uint32_t* words_;
  int lane_;
};

}  // namespace sparsemla::gpu::top_k::sm90
