// For the quick search: a CTA's slice of a row that the scoring kernel wrote, and its bins in shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/registers.cuh"
#include "backends/cuda/top_k/bin_tile.cuh"
#include "backends/cuda/top_k/histogram.cuh"

namespace sparsemla::gpu::top_k {

// Keeps an address in two registers. nvcc 13.0 would otherwise recompute it right before each use.
template <class T>
__device__ __forceinline__ T* pinned(T* global) {
  ptx::make_opaque(global);
  __builtin_assume(__isGlobal(global));
  return global;
}

// The first item of this thread's first quad.
__device__ __forceinline__ uint32_t own_item() { return threadIdx.x * kQuadItems; }

// A span is at most kTileItems items of a row, in whole groups. A thread's quad that is `step` items after its first
// lies at `first + own_offset() + offset_of(step)`. The scoring kernel writes scores in whole groups, with -inf for
// the columns that are not eligible.
struct ColumnSpan {
  const float* row;
  int32_t first;
  uint32_t count;

  __device__ int32_t offset_of(uint32_t step, bool) const { return step; }
  __device__ uint32_t own_offset() const { return own_item(); }
  __device__ int32_t column(uint32_t item) const { return first + item; }
  __device__ void drop_unwritten(int32_t, float4&) const {}
};

// Maxima need not begin and end with a group.
struct MaximaSpan : ColumnSpan {
  Range written;

  __device__ void drop_unwritten(int32_t item, float4& quad) const {
    const auto value = [&](int index, float read) {
      return static_cast<uint32_t>(item + index - written.begin) < static_cast<uint32_t>(written.size()) ? read
                                                                                                         : -kInfinity;
    };
    quad = {value(0, quad.x), value(1, quad.y), value(2, quad.z), value(3, quad.w)};
  }
};

struct ListedSpan : ColumnSpan {
  const uint16_t* groups;  // In shared memory, counted from `first`.

  __device__ int32_t offset_of(uint32_t step, bool exists) const {
    return (exists ? groups[own_item() / kGroupColumns + step / kGroupColumns] : 0) * kGroupColumns;
  }
  __device__ uint32_t own_offset() const { return own_item() % kGroupColumns; }
  __device__ int32_t column(uint32_t item) const {
    return first + groups[item / kGroupColumns] * kGroupColumns + item % kGroupColumns;
  }
};

// A bit for each of a thread's 2^thread_bits consecutive items.
struct ItemBits {
  uint64_t bits;
  int thread_bits;

  template <class Visit>
  __device__ void for_each(const Visit& visit) const {
#pragma unroll 1
    for (uint64_t rest = bits; rest != 0; rest &= rest - 1) {
      visit((threadIdx.x << thread_bits) + __popcll(~rest & (rest - 1)));
    }
  }
};

template <class Span>
class ScoreTile {
 public:
  __device__ ScoreTile(const Span& span, std::byte* shared)
      : span_(span),
        own_(pinned(span.row + span.first + span.own_offset())),
        bins_(reinterpret_cast<uint8_t*>(shared)) {}

  __device__ const Span& span() const { return span_; }

  __device__ void start_loads() {
#pragma unroll
    for (int step = 0; step < kQuadsInFlight; ++step) load(step * kStepItems, quads_[step]);
  }

  // Follows start_loads. Bins all items and adds them to the histogram.
  __device__ void assign_bins(LinearBinner binner, Histogram& histogram) {
    const Histogram::Counter counter(histogram);
    uint8_t* to = bins_ + swizzled(own_item());
#pragma unroll 1
    for (uint32_t batch = 0;; batch += kBatchItems) {
#pragma unroll
      for (int step = 0; step < kQuadsInFlight; ++step) {
        const uint32_t offset = batch + step * kStepItems;
        if (offset + own_item() >= span_.count) return;
        float4& quad = quads_[step];
        span_.drop_unwritten(offset + own_item(), quad);
        const uint32_t bins[] = {binner.biased_bin(quad.x), binner.biased_bin(quad.y), binner.biased_bin(quad.z),
                                 binner.biased_bin(quad.w)};
        load(offset + kBatchItems, quad);
#pragma unroll
        for (const uint32_t bin : bins) counter.count(bin);
        *reinterpret_cast<uint32_t*>(to + offset) =
            (bins[0] - LinearBinner::kBias) + (bins[1] << 8) + (bins[2] << 16) + (bins[3] << 24);
      }
    }
  }

  // log2 of the number of consecutive items in a thread's mask.
  __device__ int thread_bits() const { return span_.count > 32 * kThreads ? 6 : span_.count > 16 * kThreads ? 5 : 4; }

  struct Split {
    uint64_t above = 0;
    uint64_t inside = 0;
  };

  // Masks of this thread's items above `bin` and in it.
  __device__ Split split_at(uint32_t bin) const {
    constexpr uint32_t kEachByte = 0x01010101;
    const uint32_t first = threadIdx.x << thread_bits();
    Split split;
#pragma unroll 1
    for (uint32_t end = min(first + (1 << thread_bits()), span_.count); end > first; end -= kGroupColumns) {
      const uint4 bins = *reinterpret_cast<const uint4*>(bins_ + swizzled(end - kGroupColumns));
      const auto from = [&](uint32_t lowest) {
        uint32_t bits = 0;
        for (const uint32_t word : {bins.w, bins.z, bins.y, bins.x}) {
          bits = push_top_bits(bits, word + (kBins - lowest) * kEachByte);
        }
        return bits;
      };
      const uint32_t above = from(bin + 1);
      split = {split.above << kGroupColumns | above, split.inside << kGroupColumns | (from(bin) ^ above)};
    }
    return split;
  }

 private:
  static constexpr int kQuadsInFlight = 4;
  static constexpr int kStepItems = kThreads * kQuadItems;
  static constexpr int kBatchItems = kQuadsInFlight * kStepItems;

  // Under a predicate, not a branch, so that no load waits for the one before it.
  __device__ void load(uint32_t offset, float4& quad) const {
    const bool exists = offset + own_item() < span_.count;
    const float* from = own_ + span_.offset_of(offset, exists);
    ptx::load_or_undefined(exists, from, quad);
  }

  Span span_;
  const float* own_;
  uint8_t* bins_;
  float4 quads_[kQuadsInFlight];
};

}  // namespace sparsemla::gpu::top_k
