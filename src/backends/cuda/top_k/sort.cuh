// Sorts results: by buckets or by radix in shared memory, or with a bitonic network in global memory.
// `Output` has store(i, result) and key(result), and for the network also load(i) and precedes(a, b). The largest key
// comes first. In shared memory, results with equal keys stay in order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/top_k/plan.h"

namespace sparsemla::gpu::top_k {

inline constexpr int kSortWarps = kThreads / kWarpSize;

// The most results that a thread sorts.
template <class Result>
inline constexpr int kOwnResults = kSortBytes / sizeof(Result) / kThreads;

template <class Key>
__device__ __forceinline__ int bit_width(Key key) {
  return sizeof(Key) == 4 ? 32 - __clz(static_cast<int>(key)) : 64 - __clzll(static_cast<long long>(key));
}

// Maps a key to its distance from the best one, in as few bits as a subtraction and a shift can.
template <class Key>
struct KeyScale {
  Key best;
  int unit_bits;  // The keys agree in this many low bits, as those of upconverted 16-bit floats do.
  int bits;       // Of the largest distance.

  __device__ Key distance(Key key) const { return (best - key) >> unit_bits; }
};

// Finds the KeyScale of a CTA's keys. It lives in shared memory.
template <class Key>
class KeyScaleReducer {
 public:
  // For all threads of a CTA, each with some of the keys. `common` is one key that all of them pass.
  template <int kCount>
  __device__ KeyScale<Key> scale_of(const Key (&keys)[kCount], Key common) {
    Key best = common;
    Key worst = common;
    Key differing = 0;
#pragma unroll
    for (const Key key : keys) {
      best = max(best, key);
      worst = min(worst, key);
      differing |= key ^ common;
    }
    const Extent of_warp = Extent{best, worst, differing & -differing}.of_warp();
    if (lane_index() == 0) of_warps_[warp_index()] = of_warp;
    __syncthreads();
    const Extent all = of_warps_[lane_index() % kSortWarps].of_warp();
    const int unit_bits = max(bit_width(all.unit) - 1, 0);
    return {all.best, unit_bits, bit_width((all.best - all.worst) >> unit_bits)};
  }

 private:
  struct alignas(16) Extent {
    Key best;
    Key worst;
    Key unit;  // The lowest bit in which two keys differ, or 0.

    __device__ Extent of_warp() const { return {warp_max(best), warp_min(worst), warp_min(unit - 1) + 1}; }
  };

  Extent of_warps_[kSortWarps];
};

// The fast sort. A result's tag has its key's distance in the high bits and its position in the low bits, so no two
// tags are equal and ties stay in order. The tags' top bits distribute the results into buckets, within which a few
// comparisons rank them. It lives in shared memory.
template <class Result, class Output>
class BucketSort {
 public:
  using Key = typename Output::Key;
  static constexpr int kOwn = kOwnResults<Result>;

  // A barrier must follow.
  __device__ void clear() {
#pragma unroll
    for (int quad = 0; quad < kOwnQuads; ++quad) quads_[quad * kThreads + threadIdx.x] = {};
  }

  // `keys[step]` belongs to `results[step * kThreads + threadIdx.x]`. Returns false, with nothing written, if a bucket
  // gets kBucketLimit results or the distances need more than 32 bits.
  __device__ bool run(const Result* results, uint32_t count, const Key (&keys)[kOwn], const KeyScale<Key>& scale,
                      const Cluster& cluster, const Output& output) {
    if (scale.bits > 32) return false;
    const int position_bits = bit_width(count - 1);
    const int bucket_shift = max(scale.bits + position_bits - kBucketBits, 0);
    const auto tag_of = [&](Key key, uint32_t position) {
      return uint64_t{static_cast<uint32_t>(scale.distance(key))} * (1U << position_bits) + position;
    };
    const auto bucket_of = [&](uint64_t tag) { return __funnelshift_r(tag, tag >> 32, bucket_shift); };
    const auto position_at = [&](uint32_t offset) { return low_tags_[offset] & ((1U << position_bits) - 1); };
    const auto bucket_at = [&](uint32_t offset) {
      return bucket_of(tag_of(output.key(results[position_at(offset)]), position_at(offset)));
    };

    uint32_t packed_ranks[kOwn] = {};  // Arrival order in the bucket * kBuckets + bucket.
    for_own_positions(count, [&](int step, uint32_t position) {
      const uint32_t bucket = bucket_of(tag_of(keys[step], position));
      packed_ranks[step] = arrive(bucket) * kBuckets + bucket;
    });
    __syncthreads();
    if (!find_starts()) return false;
    for_own_positions(count, [&](int step, uint32_t position) {
      const uint32_t offset = start_of(packed_ranks[step] % kBuckets) + packed_ranks[step] / kBuckets;
      low_tags_[offset] = static_cast<uint32_t>(tag_of(keys[step], position));
    });
    __syncthreads();

    // Neighbouring threads now share buckets, so their loops are about as long and their stores are close. CTAs
    // differ in their order within a bucket, so each takes whole buckets.
    const int rank_bits = bit_width(static_cast<uint32_t>(cluster.size)) - 1;
    const auto slice_start = [&](uint32_t rank) {
      const uint32_t offset = rank * count >> rank_bits;
      return offset == 0 || offset == count ? offset : start_of(bucket_at(offset));
    };
    const uint32_t end = slice_start(cluster.rank + 1);
#pragma unroll 2
    for (uint32_t offset = slice_start(cluster.rank) + threadIdx.x; offset < end; offset += kThreads) {
      const Result result = results[position_at(offset)];
      const uint32_t bucket = bucket_at(offset);
      const uint32_t bucket_end = bucket + 1 < kBuckets ? start_of(bucket + 1) : count;
      output.store(rank_in(start_of(bucket), bucket_end, low_tags_[offset]), result);
    }
    return true;
  }

 private:
  static constexpr int kBucketBits = 13;
  static constexpr uint32_t kBuckets = 1 << kBucketBits;
  static constexpr int kOwnQuads = kBuckets * sizeof(uint16_t) / sizeof(uint4) / kThreads;
  static constexpr uint32_t kBothHalves = 0x10001;

  // Ranking is quadratic in a bucket's size. From this power of two on, the radix sort may be faster.
  static constexpr uint32_t kBucketLimit = 64;

  // The tags of one bucket differ by less than 2^31, so the sign of their low words' difference compares them.
  static_assert(kOwn * kThreads < kBuckets);

  template <class Visit>
  __device__ static void for_own_positions(uint32_t count, const Visit& visit) {
#pragma unroll
    for (int step = 0; step < kOwn; ++step) {
      if (step * kThreads + threadIdx.x < count) visit(step, step * kThreads + threadIdx.x);
    }
  }

  // Tied keys fill buckets at a stride, which the swizzle spreads over all banks.
  __device__ static uint32_t swizzled(uint32_t pair) { return pair ^ (pair / kWarpSize % kWarpSize); }

  __device__ uint32_t start_of(uint32_t bucket) const {
    return starts_[bucket ^ (bucket / kWarpSize & 2 * (kWarpSize - 1))];
  }

  // Returns how many results came to the bucket earlier.
  __device__ uint32_t arrive(uint32_t bucket) {
    const uint32_t shift = bucket % 2 * 16;
    return atomicAdd(&pairs_[swizzled(bucket / 2)], 1U << shift) >> shift & 0xFFFF;
  }

  // Turns the buckets' sizes into their first offsets. Returns whether all are below kBucketLimit.
  __device__ bool find_starts() {
    constexpr int kOwnPairs = kBuckets / 2 / kThreads;
    const uint32_t first = swizzled(threadIdx.x * kOwnPairs);
    uint32_t sizes[kOwnPairs];
    uint32_t sums = 0;
    uint32_t any = 0;
#pragma unroll
    for (int pair = 0; pair < kOwnPairs; ++pair) {
      sizes[pair] = pairs_[first ^ pair];
      sums += sizes[pair];
      any |= sizes[pair];
    }
    int32_t total = 0;
    auto start = static_cast<uint32_t>(scan_.exclusive_sum(static_cast<int32_t>(sums * kBothHalves >> 16), total));
#pragma unroll
    for (int pair = 0; pair < kOwnPairs; ++pair) {
      const uint32_t starts = start * kBothHalves + (sizes[pair] << 16);
      pairs_[first ^ pair] = starts;
      start = (starts + sizes[pair]) >> 16;
    }
    return __syncthreads_and((any & ~((kBucketLimit - 1) * kBothHalves)) == 0) != 0;
  }

  __device__ uint32_t rank_in(uint32_t begin, uint32_t end, uint32_t low_tag) const {
    constexpr uint32_t kAtOnce = 4;
    uint32_t rank = begin;
#pragma unroll 1
    for (uint32_t first = begin; first < end; first += kAtOnce) {
#pragma unroll
      for (uint32_t offset = first; offset != first + kAtOnce; ++offset) {
        rank += ((offset < end ? low_tags_[offset] : low_tag) - low_tag) >> 31;
      }
    }
    return rank;
  }

  union {
    CtaScan<int32_t, kThreads> scan_;
    uint32_t low_tags_[kOwn * kThreads];
  };
  union {  // 16 bits a bucket.
    uint16_t starts_[kBuckets];
    uint32_t pairs_[kBuckets / 2];
    uint4 quads_[kOwnQuads * kThreads];
  };
};

// A stable LSD radix sort, whose time depends only on the number of results and the range of their keys. It lives in
// shared memory.
template <class Result, class Output>
class RadixSort {
 public:
  using Key = typename Output::Key;

  __device__ void run(Result* results, uint32_t count, const KeyScale<Key>& scale, const Output& output) {
#pragma unroll 1
    for (int shift = 0; shift < scale.bits; shift += kDigitBits) {
      sort_by(results, count, [&](const Result& result) {
        return static_cast<uint32_t>(scale.distance(output.key(result)) >> shift) % kDigits;
      });
    }
#pragma unroll 2
    for (uint32_t position = threadIdx.x; position < count; position += kThreads)
      output.store(position, results[position]);
  }

 private:
  static constexpr int kOwn = kOwnResults<Result>;
  static constexpr int kDigitBits = 8;
  static constexpr uint32_t kDigits = 1 << kDigitBits;
  static constexpr int kDigitThreads = kThreads / kDigits;
  static constexpr int kScannedWarps = kSortWarps / kDigitThreads;

  // Each warp takes a run of the results. Positions past the end get the last digit, so they stay past the end.
  template <class DigitOf>
  __device__ void sort_by(Result* results, uint32_t count, const DigitOf& digit_of) {
    const uint32_t steps = (count + kThreads - 1) / kThreads;
    const uint32_t first = warp_index() * steps * kWarpSize + lane_index();
    uint32_t* counts = counts_[warp_index()];
#pragma unroll
    for (uint32_t digit = 0; digit < kDigits; digit += kWarpSize) counts[digit + lane_index()] = 0;

    Result own[kOwn] = {};
    uint32_t packed_ranks[kOwn] = {};  // Rank among the warp's equal digits * kDigits + digit.
#pragma unroll
    for (uint32_t step = 0; step < kOwn; ++step) {
      if (step >= steps) break;
      const bool present = static_cast<int32_t>(step * kWarpSize) < static_cast<int32_t>(count - first);
      own[step] = present ? (results + first)[step * kWarpSize] : Result{};
      const uint32_t digit = present ? digit_of(own[step]) : kDigits - 1;
      packed_ranks[step] = count_in_lane_order(counts, digit) * kDigits + digit;
    }
    __syncthreads();
    find_starts();
#pragma unroll
    for (uint32_t step = 0; step < kOwn; ++step) {
      if (step >= steps) break;
      const uint32_t position = counts[packed_ranks[step] % kDigits] + packed_ranks[step] / kDigits;
      if (position < count) results[position] = own[step];
    }
    __syncthreads();
  }

  // As if each lane in turn returned `counts[digit]++`.
  __device__ static uint32_t count_in_lane_order(uint32_t* counts, uint32_t digit) {
    uint32_t peers = kAllLanes;
#pragma unroll
    for (int bit = 0; bit < kDigitBits; ++bit) {
      const bool set = (digit & 1U << bit) != 0;
      const uint32_t lanes = __ballot_sync(kAllLanes, set);
      peers &= set ? lanes : ~lanes;
    }
    __syncwarp();
    const uint32_t rank = counts[digit] + __popc(peers & ((1U << lane_index()) - 1));
    __syncwarp();
    if (peers >> lane_index() == 1) counts[digit] = rank + 1;
    return rank;
  }

  // Turns the counts into first positions: by digit, and within a digit by warp.
  __device__ void find_starts() {
    auto* rows = counts_ + threadIdx.x % kDigitThreads * kScannedWarps;
    const uint32_t digit = threadIdx.x / kDigitThreads;
    uint32_t before[kScannedWarps];
    uint32_t sum = 0;
#pragma unroll
    for (int row = 0; row < kScannedWarps; ++row) {
      before[row] = sum;
      sum += rows[row][digit];
    }
    int32_t total = 0;
    const int32_t start = scan_.exclusive_sum(static_cast<int32_t>(sum), total);
#pragma unroll
    for (int row = 0; row < kScannedWarps; ++row) rows[row][digit] = start + before[row];
    __syncthreads();
  }

  // The padding puts the threads that scan one digit on different banks.
  uint32_t counts_[kSortWarps][kDigits + kWarpSize / kSortWarps];
  CtaScan<int32_t, kThreads> scan_;
};

// Sorts results in shared memory, by buckets if it can. It lives in shared memory too.
template <class Result, class Output>
class SharedSort {
 public:
  // For all threads of a cluster whose CTAs all hold the same results.
  __device__ void run(Result* results, uint32_t count, const Cluster& cluster, const Output& output) {
    if (count == 0) return;
    Key keys[kOwnResults<Result>];
#pragma unroll
    for (uint32_t step = 0; step < kOwnResults<Result>; ++step) {
      keys[step] = output.key(results[min(step * kThreads + threadIdx.x, count - 1)]);
    }
    buckets_.clear();
    const KeyScale<Key> scale = reducer_.scale_of(keys, output.key(results[0]));
    if (buckets_.run(results, count, keys, scale, cluster, output) || cluster.rank != 0) return;
    __syncthreads();
    radix_.run(results, count, scale, output);
  }

 private:
  using Key = typename Output::Key;

  union {
    KeyScaleReducer<Key> reducer_;  // It does not overlap the buckets' counters, which are cleared meanwhile.
    BucketSort<Result, Output> buckets_;
    RadixSort<Result, Output> radix_;
  };
};

// For results that no shared memory holds: a bitonic network, which needs no second buffer. Every exchange moves the
// better result forward, so `count` may be any number.
template <class Output>
__device__ void sort_in_place(const Output& output, uint32_t count) {
  for (uint32_t half = 1; half < count; half *= 2) {
    for (uint32_t distance = half; distance > 0; distance /= 2) {
      const uint32_t flip = distance == half ? 2 * half - 1 : distance;
#pragma unroll 1
      for (uint32_t pair = threadIdx.x;; pair += kThreads) {
        const uint32_t front = pair + (pair & -distance);
        if (front >= count) break;
        const uint32_t back = front ^ flip;
        if (back >= count) continue;
        const auto first = output.load(front);
        const auto second = output.load(back);
        if (!output.precedes(second, first)) continue;
        output.store(front, second);
        output.store(back, first);
      }
      __syncthreads();
    }
  }
}

// Takes a cluster's results in any order and leaves them sorted in `output`.
template <class Result, class Output>
class Sorter {
 public:
  // Without shared memory, results go straight to the output.
  __device__ Sorter(const Output& output, std::byte* shared)
      : output_(output), shared_(reinterpret_cast<Result*>(shared)) {}

  __device__ void add(const Cluster& cluster, int32_t position, const Result& result) const {
    if (shared_ == nullptr) return output_.store(position, result);
    cluster.shared_of(cluster.size - 1, shared_)[position] = result;
  }

  // For all threads of the cluster. Only the last rank needs the count. `spare` is kTileItems bytes of shared memory.
  __device__ void finish(const Cluster& cluster, uint32_t count, std::byte* spare) const {
    cluster.sync();
    if (!cluster.is_last()) return;
    if (shared_ == nullptr) return sort_in_place(output_, count);
    static_assert(sizeof(SharedSort<Result, Output>) <= kTileItems);
    reinterpret_cast<SharedSort<Result, Output>*>(spare)->run(shared_, count, Cluster{}, output_);
  }

 private:
  const Output& output_;
  Result* shared_;
};

}  // namespace sparsemla::gpu::top_k
