// A coder maps items to 7-bit codes that never fall as the key rises. What does not compete gets code 0. Any such map
// gives the exact result; a good one leaves few items with the same code as the last wanted one.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/order_keys.cuh"
#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/registers.cuh"
#include "backends/cuda/top_k/entries.cuh"

namespace sparsemla::gpu::selection {

// The last code is kept for items that a closer look lifts above their own.
inline constexpr int kCodes = 128;
inline constexpr uint32_t kTopCode = kCodes - 2;

// Equal steps of value: two instructions an item.
struct LinearCoder {
  static constexpr uint32_t kBias = 0x4B000000;    // The bits of 2^23, whose last place is 1.
  static constexpr float kLeastScale = 0x1p-126F;  // Infinity times 0 would lose its place.

  float scale;
  float offset;

  __device__ uint32_t code(float rough) const { return biased_code(rough) - kBias; }

  // The code plus kBias, which leaves it as the low byte.
  __device__ uint32_t biased_code(float rough) const {
    // A product with a subnormal would give the integer in one instruction less, but ptxas 13.0 then folds some of
    // the codes to 0.
    return __float_as_uint(__fmaf_rn(__saturatef(__fmaf_rn(rough, scale, offset)), kTopCode, __uint_as_float(kBias)));
  }

  // Spreads the codes over `width` from `low` on, and leaves the part `margin` of them for what lies below.
  __device__ static LinearCoder of_window(float low, float width, float margin) {
    width = fmaxf(width, fmaxf(fabsf(low) * 0x1p-12F, 0x1p-100F));
    const float scale = fmaxf(__fdividef(1, width), kLeastScale);
    return {scale, margin - low * scale};
  }

  // Spreads all codes over the values that have this one. The top code has no upper end, so it gets a wide window.
  __device__ LinearCoder zoomed_to(uint32_t code) const {
    const bool is_top = code == kTopCode;
    const float factor = is_top ? 0.25F : 0.96F * kTopCode;
    const float from_code = offset - static_cast<float>(code) * (1.0F / kTopCode);
    return {clamp_to(scale * factor, kLeastScale, 0x1p126F), from_code * factor + (is_top ? 0.01F : 0.5F)};
  }

  // Gives every item that competes a code above 0.
  __device__ static LinearCoder of_everything() { return {0x1p-130F, 0.5F}; }
};

// Equal steps of key, which tell any two keys apart in the end.
template <class Key>
struct KeyCoder {
  Key lowest;
  int shift;

  __device__ static KeyCoder of_range(Key lowest, Key highest) {
    return {lowest, 64 - __clzll(static_cast<long long>((highest - lowest) / (kTopCode - 1)))};
  }

  __device__ uint32_t code(Key key) const {
    return key < lowest ? 0 : static_cast<uint32_t>(min((key - lowest) >> shift, Key{kTopCode - 1})) + 1;
  }
};

// Guesses from a sample of 128 items where the last wanted one lies. It lives in shared memory.
class Sample {
 public:
  static constexpr int kSize = kEntriesAtOnce;

  // Evenly spread, but at no fixed stride that a periodic row could share.
  __device__ static uint32_t fraction() {
    const uint32_t index = threadIdx.x / kEntryThreads;
    return index * (UINT32_MAX / kSize + 1) + index * 0x9E3779B9 / kSize;
  }

  // For all threads, each with the item at its fraction(). `kept` is the part of all items that is wanted.
  __device__ LinearCoder coder_for(float rough, float kept) {
    const uint32_t key = float_key(rough);
    const uint32_t distinct_key = (key / (2 * kSize) * kSize) | threadIdx.x / kEntryThreads;
    keys_[threadIdx.x / kEntryThreads] = distinct_key;
    const int32_t competing = __syncthreads_count(key >= kLowestFiniteKey) / kEntryThreads;

    // Fewer than one row in 10,000 has more than `low_rank` samples among its wanted items.
    const float expected = kept * kSize;
    const float variance = fmaxf(expected * (1 - kept), 1);
    const auto low_rank = static_cast<int32_t>(expected + 3.8F * variance * rsqrtf(variance) + 2);
    const float stretch = 2.3F + __fdividef(2, fmaxf(expected, 1.6F));
    const int32_t rank = rank_of(distinct_key);
    if (rank == clamp_to(competing - 1, 0, max(low_rank, 8))) low_ = rough;
    if (rank == min(static_cast<int32_t>(expected), competing) / 2) middle_ = rough;
    __syncthreads();

    // The best samples may be outliers, so the top is extrapolated, and further where few samples lie near it.
    // A plateau at `low_` stays clear of code 0.
    return LinearCoder::of_window(low_, stretch * (middle_ - low_), 0x1p-6F);
  }

 private:
  // These keys have 31 bits, so the sign of a difference compares them.
  __device__ int32_t rank_of(uint32_t key) const {
    const auto* quads = reinterpret_cast<const uint4*>(keys_) + threadIdx.x % kEntryThreads;
    const auto exceeds = [&](uint32_t other) { return (key - other) >> 31; };
    uint32_t larger = 0;
#pragma unroll
    for (int step = 0; step < kSize / 4; step += kEntryThreads) {
      const uint4 other = quads[step];
      larger += exceeds(other.x) + exceeds(other.y) + exceeds(other.z) + exceeds(other.w);
    }
    return sum_over_entry_threads(static_cast<int32_t>(larger));
  }

  alignas(16) uint32_t keys_[kSize];
  float low_;
  float middle_;
};

// The code of the last wanted item, or 0 if there are too few items.
struct Boundary {
  uint32_t code;
  int32_t above;         // The team's items with higher codes.
  int32_t above_before;  // Those of the lower ranks.
  int32_t inside;        // The team's items with this code.
  int32_t inside_before;
  int32_t inside_here;
  int32_t most_from;  // The most items that any one rank has from this code up.
};

class Tally {
 public:
  __device__ void open() { mailbox_.open(); }
  __device__ void close() { mailbox_.close(); }

  // A barrier separates it from both other calls.
  __device__ void clear() {
    if (threadIdx.x < kCodes) counts_[threadIdx.x] = 0;
  }

  // Code 0 need not be counted truly.
  __device__ void count(uint32_t code) { atomicAdd(&counts_[code], 1); }

  // Counts biased codes, with one instruction less than taking the bias off each.
  class Counter {
   public:
    __device__ explicit Counter(Tally& tally) : origin_(shared_address(tally.counts_) - kBytes * LinearCoder::kBias) {
      ptx::make_opaque(origin_);
    }

    __device__ void count(uint32_t biased_code) const { ptx::red_increment(origin_ + kBytes * biased_code); }

   private:
    static constexpr uint32_t kBytes = sizeof(uint32_t);
    SharedAddress origin_;
  };

  // For all threads of the team, with a team barrier between two calls. `items` is this block's number of them.
  __device__ Boundary find_boundary(const Cluster& team, int32_t items, int32_t wanted, uint32_t round) {
    __syncthreads();
    if (warp_index() < team.size) send_counts(team, items);
    mailbox_.await(team, team.size * sizeof(counts_), round);

    const uint32_t code = threadIdx.x / kEntryThreads;
    const auto* rows = at_least_ + threadIdx.x % kEntryThreads;
    const int ranks_left = team.size - static_cast<int>(threadIdx.x % kEntryThreads);
    int32_t at_least = 0;
#pragma unroll
    for (int step = 0; step < kMaxClusterSize; step += kEntryThreads) {
      if (step < ranks_left) at_least += rows[step][code];
    }
    const bool enough = sum_over_entry_threads(at_least) >= wanted;
    return describe(team, static_cast<uint32_t>(__syncthreads_count(enough && code > 0)) / kEntryThreads);
  }

 private:
  // Warp r tells rank r how many items this block has from each code up.
  __device__ void send_counts(const Cluster& team, int32_t items) {
    const uint4 counts = reinterpret_cast<const uint4*>(counts_)[lane_index()];
    const uint32_t from_x = warp_suffix_sum(counts.x + counts.y + counts.z + counts.w);
    const uint32_t from_y = from_x - counts.x;
    const uint32_t from_z = from_y - counts.y;
    const uint4 at_least{lane_index() == 0 ? static_cast<uint32_t>(items) : from_x, from_y, from_z, from_z - counts.z};
    mailbox_.send(team, warp_index(), reinterpret_cast<uint4*>(at_least_[team.rank]) + lane_index(), at_least);
  }

  __device__ Boundary describe(const Cluster& team, uint32_t code) const {
    const bool is_rank = lane_index() < team.size;
    const int32_t above = is_rank ? at_least_[lane_index()][code + 1] : 0;
    const int32_t inside = is_rank ? at_least_[lane_index()][code] - above : 0;
    const bool before = lane_index() < team.rank;
    return {.code = code,
            .above = warp_sum(above),
            .above_before = warp_sum(before ? above : 0),
            .inside = warp_sum(inside),
            .inside_before = warp_sum(before ? inside : 0),
            .inside_here = __shfl_sync(kAllLanes, inside, team.rank),
            .most_from = __reduce_max_sync(kAllLanes, above + inside)};
  }

  static_assert(kCodes == kEntriesAtOnce && kCodes == 4 * kWarpSize && kThreads / kWarpSize >= kMaxClusterSize);

  alignas(16) uint32_t counts_[kCodes];
  alignas(16) int32_t at_least_[kMaxClusterSize][kCodes + 8];  // Four ranks' rows lie in different banks.
  Mailbox mailbox_;
};

}  // namespace sparsemla::gpu::selection
