// The histogram that finds the threshold bin, which holds the k-th best item.
// A binner maps items to 7-bit bins that never fall as the key rises. Items that are not eligible go to bin 0. Any such
// map gives the exact result; a good one leaves few items in the threshold bin.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/order_keys.cuh"
#include "backends/cuda/primitives/rank.cuh"
#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/registers.cuh"
#include "backends/cuda/top_k/entries.cuh"

namespace sparsemla::gpu::top_k {

// Binners use bins 0 to kTopBin. The one above is spare, since selected items of the threshold bin move up by one.
inline constexpr int kBins = 128;
inline constexpr uint32_t kTopBin = kBins - 2;

// Bins of equal width in value, at two instructions an item.
struct LinearBinner {
  static constexpr uint32_t kBias = 0x4B000000;  // The bits of 2^23, whose last place is 1.
  static constexpr float kMinScale = 0x1p-126F;  // A scale of 0 would turn an infinity into NaN.

  float scale;
  float offset;

  __device__ uint32_t bin(float approx) const { return biased_bin(approx) - kBias; }

  // The bin plus kBias, which leaves it as the low byte.
  __device__ uint32_t biased_bin(float approx) const {
    // Multiplying by a subnormal would save an instruction, but the ptxas of nvcc 13.0 then wrongly folds some of the
    // bins to 0.
    return __float_as_uint(__fmaf_rn(__saturatef(__fmaf_rn(approx, scale, offset)), kTopBin, __uint_as_float(kBias)));
  }

  // Spreads the bins over `width` from `low` on, and leaves the fraction `margin` of them for lower values.
  __device__ static LinearBinner of_window(float low, float width, float margin) {
    width = fmaxf(width, fmaxf(fabsf(low) * 0x1p-12F, 0x1p-100F));
    const float scale = fmaxf(__fdividef(1, width), kMinScale);
    return {scale, margin - low * scale};
  }

  // Spreads all bins over the values that are now in `bin`. The top bin has no upper end, so it gets a wide window.
  __device__ LinearBinner zoomed_to(uint32_t bin) const {
    const bool is_top = bin == kTopBin;
    const float factor = is_top ? 0.25F : 0.96F * kTopBin;
    const float from_bin = offset - static_cast<float>(bin) * (1.0F / kTopBin);
    return {clamp_to(scale * factor, kMinScale, 0x1p126F), from_bin * factor + (is_top ? 0.01F : 0.5F)};
  }

  // Puts every eligible item in a bin above 0.
  __device__ static LinearBinner of_everything() { return {0x1p-130F, 0.5F}; }
};

// Bins of equal width in key. Applied repeatedly, they separate any two different keys.
template <class Key>
struct KeyBinner {
  Key lowest;
  int shift;

  __device__ static KeyBinner of_range(Key lowest, Key highest) {
    return {lowest, 64 - __clzll(static_cast<long long>((highest - lowest) / (kTopBin - 1)))};
  }

  __device__ uint32_t bin(Key key) const {
    return key < lowest ? 0 : static_cast<uint32_t>(min((key - lowest) >> shift, Key{kTopBin - 1})) + 1;
  }
};

// Estimates the value of the k-th best item from 128 samples, and places the bins around it. It lives in shared memory.
class SampleEstimator {
 public:
  static constexpr int kSize = kEntriesAtOnce;

  // Evenly spread, but at no fixed stride that a periodic row could share.
  __device__ static uint32_t fraction() {
    const uint32_t index = threadIdx.x / kRankLanes;
    return index * (UINT32_MAX / kSize + 1) + index * 0x9E3779B9 / kSize;
  }

  // For all threads, each with the item at its fraction(). `kept` is k divided by the number of items.
  __device__ LinearBinner binner_for(float approx, float kept) {
    const uint32_t key = float_key(approx);
    // The top bit is clear, and the sample's index replaces the low bits.
    const uint32_t distinct_key = (key / (2 * kSize) * kSize) | threadIdx.x / kRankLanes;
    keys_[threadIdx.x / kRankLanes] = distinct_key;
    const int32_t eligible = __syncthreads_count(key >= kLowestFiniteKey) / kRankLanes;

    // The number of samples among the k best is binomial. At 3.8 standard deviations above its mean, it exceeds
    // `low_rank` in fewer than one row in 10,000.
    const float expected = kept * kSize;
    const float variance = fmaxf(expected * (1 - kept), 1);
    const auto low_rank = static_cast<int32_t>(expected + 3.8F * variance * rsqrtf(variance) + 2);
    const float stretch = 2.3F + __fdividef(2, fmaxf(expected, 1.6F));
    const int32_t rank = rank_among_128(keys_, distinct_key);
    if (rank == clamp_to(eligible - 1, 0, max(low_rank, 8))) low_ = approx;
    if (rank == min(static_cast<int32_t>(expected), eligible) / 2) middle_ = approx;
    __syncthreads();

    // The best samples may be outliers, so the window's top is extrapolated, the more so the fewer samples lie near it.
    // The margin keeps a run of values equal to `low_` out of bin 0.
    return LinearBinner::of_window(low_, stretch * (middle_ - low_), 0x1p-6F);
  }

 private:
  static_assert(kSize == 128);

  alignas(16) uint32_t keys_[kSize];
  float low_;
  float middle_;
};

// The bin that holds the k-th best item, or bin 0 if too few items are eligible.
struct Threshold {
  uint32_t bin;
  int32_t above;         // The cluster's items in higher bins.
  int32_t above_before;  // Those of the CTAs of lower rank.
  int32_t inside;        // The cluster's items in this bin.
  int32_t inside_before;
  int32_t inside_here;
  int32_t most_from;  // The most items that any one CTA has in this bin and above.
};

// Each CTA counts its own items by bin, and all exchange their counts. It lives in shared memory.
class Histogram {
 public:
  __device__ void open() { mailbox_.open(); }
  __device__ void close() { mailbox_.close(); }

  // A barrier must separate this from `count` and from `find_threshold`.
  __device__ void clear() {
    if (threadIdx.x < kBins) counts_[threadIdx.x] = 0;
  }

  // The count of bin 0 is never read, so it may be wrong.
  __device__ void count(uint32_t bin) { atomicAdd(&counts_[bin], 1); }

  // Counts biased bins, with one instruction less than taking the bias off each.
  class Counter {
   public:
    __device__ explicit Counter(Histogram& histogram)
        : origin_(shared_address(histogram.counts_) - kBytes * LinearBinner::kBias) {
      ptx::make_opaque(origin_);
    }

    __device__ void count(uint32_t biased_bin) const { ptx::red_increment(origin_ + kBytes * biased_bin); }

   private:
    static constexpr uint32_t kBytes = sizeof(uint32_t);
    SharedAddress origin_;
  };

  // For all threads of the cluster, with a cluster barrier between two calls. `items` is the number of this CTA's
  // items, and `round` counts the calls from 0.
  __device__ Threshold find_threshold(const Cluster& cluster, int32_t items, int32_t wanted, uint32_t round) {
    __syncthreads();
    if (warp_index() < cluster.size) send_counts(cluster, items);
    mailbox_.await(cluster, cluster.size * sizeof(counts_), round);

    const uint32_t bin = threadIdx.x / kRankLanes;
    const auto* rows = at_least_ + threadIdx.x % kRankLanes;
    const int ranks_left = cluster.size - static_cast<int>(threadIdx.x % kRankLanes);
    int32_t at_least = 0;
#pragma unroll
    for (int step = 0; step < kMaxClusterSize; step += kRankLanes) {
      if (step < ranks_left) at_least += rows[step][bin];
    }
    const bool enough = sum_over_rank_lanes(at_least) >= wanted;
    return describe(cluster, static_cast<uint32_t>(__syncthreads_count(enough && bin > 0)) / kRankLanes);
  }

 private:
  // Warp r sends this CTA's suffix sums to the CTA of rank r.
  __device__ void send_counts(const Cluster& cluster, int32_t items) {
    const uint4 counts = reinterpret_cast<const uint4*>(counts_)[lane_index()];
    const uint32_t from_x = warp_suffix_sum(counts.x + counts.y + counts.z + counts.w);
    const uint32_t from_y = from_x - counts.x;
    const uint32_t from_z = from_y - counts.y;
    const uint4 at_least{lane_index() == 0 ? static_cast<uint32_t>(items) : from_x, from_y, from_z, from_z - counts.z};
    mailbox_.send(cluster, warp_index(), reinterpret_cast<uint4*>(at_least_[cluster.rank]) + lane_index(), at_least);
  }

  __device__ Threshold describe(const Cluster& cluster, uint32_t bin) const {
    const bool is_rank = lane_index() < cluster.size;
    const int32_t above = is_rank ? at_least_[lane_index()][bin + 1] : 0;
    const int32_t inside = is_rank ? at_least_[lane_index()][bin] - above : 0;
    const bool before = lane_index() < cluster.rank;
    return {.bin = bin,
            .above = warp_sum(above),
            .above_before = warp_sum(before ? above : 0),
            .inside = warp_sum(inside),
            .inside_before = warp_sum(before ? inside : 0),
            .inside_here = __shfl_sync(kAllLanes, inside, cluster.rank),
            .most_from = __reduce_max_sync(kAllLanes, above + inside)};
  }

  static_assert(kBins == kEntriesAtOnce && kBins == 4 * kWarpSize && kThreads / kWarpSize >= kMaxClusterSize);

  alignas(16) uint32_t counts_[kBins];
  alignas(16) int32_t at_least_[kMaxClusterSize][kBins + 8];  // Padded against bank conflicts.
  Mailbox mailbox_;
};

}  // namespace sparsemla::gpu::top_k
