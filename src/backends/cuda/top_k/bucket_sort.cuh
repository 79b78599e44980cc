// The quick way to sort a block's results. A result's *tag* is its key's depth above its place in the list, so no two
// are equal and ties stay in order. The tags' top bits deal the results into buckets, where a few comparisons rank
// them.
#pragma once

#include <cstdint>

#include "backends/cuda/top_k/compaction.cuh"
#include "backends/cuda/top_k/sort_keys.cuh"

namespace sparsemla::gpu::selection {

// It lives in shared memory.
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

  // `keys[step]` belongs to `results[step * kThreads + threadIdx.x]`. Returns false, with nothing written, if the keys
  // crowd into a bucket or are too far apart.
  __device__ bool run(const Result* results, uint32_t count, const Key (&keys)[kOwn], const KeyScale<Key>& scale,
                      const Cluster& team, const Output& output) {
    if (scale.bits > 32) return false;
    const int place_bits = bit_width(count - 1);
    const int bucket_shift = max(scale.bits + place_bits - kBucketBits, 0);
    const auto tag_of = [&](Key key, uint32_t place) {
      return uint64_t{static_cast<uint32_t>(scale.depth(key))} * (1U << place_bits) + place;
    };
    const auto bucket_of = [&](uint64_t tag) { return __funnelshift_r(tag, tag >> 32, bucket_shift); };
    const auto place_at = [&](uint32_t slot) { return low_tags_[slot] & ((1U << place_bits) - 1); };
    const auto bucket_at = [&](uint32_t slot) {
      return bucket_of(tag_of(output.key(results[place_at(slot)]), place_at(slot)));
    };

    uint32_t seats[kOwn] = {};  // A result's turn in its bucket, above that bucket.
    for_own_places(count, [&](int step, uint32_t place) {
      const uint32_t bucket = bucket_of(tag_of(keys[step], place));
      seats[step] = arrive(bucket) * kBuckets + bucket;
    });
    __syncthreads();
    if (!find_starts()) return false;
    for_own_places(count, [&](int step, uint32_t place) {
      const uint32_t slot = start_of(seats[step] % kBuckets) + seats[step] / kBuckets;
      low_tags_[slot] = static_cast<uint32_t>(tag_of(keys[step], place));
    });
    __syncthreads();

    // Neighbouring threads now share buckets, so their loops are about as long and their stores are close. Blocks
    // differ in their order within a bucket, so each takes whole buckets.
    const int rank_bits = bit_width(static_cast<uint32_t>(team.size)) - 1;
    const auto share_start = [&](uint32_t rank) {
      const uint32_t slot = rank * count >> rank_bits;
      return slot == 0 || slot == count ? slot : start_of(bucket_at(slot));
    };
    const uint32_t end = share_start(team.rank + 1);
#pragma unroll 2
    for (uint32_t slot = share_start(team.rank) + threadIdx.x; slot < end; slot += kThreads) {
      const Result result = results[place_at(slot)];
      const uint32_t bucket = bucket_at(slot);
      const uint32_t bucket_end = bucket + 1 < kBuckets ? start_of(bucket + 1) : count;
      output.store(rank_in(start_of(bucket), bucket_end, low_tags_[slot]), result);
    }
    return true;
  }

 private:
  static constexpr int kBucketBits = 13;
  static constexpr uint32_t kBuckets = 1 << kBucketBits;
  static constexpr int kOwnQuads = kBuckets * sizeof(uint16_t) / sizeof(uint4) / kThreads;
  static constexpr uint32_t kBothHalves = 0x10001;

  // Ranking takes the square of a bucket's size. From this power of two on, a radix sort may be quicker.
  static constexpr uint32_t kCrowd = 64;

  // The tags of one bucket differ by less than 2^31, so the sign of their low words' difference compares them.
  static_assert(kOwn * kThreads < kBuckets);

  template <class Visit>
  __device__ static void for_own_places(uint32_t count, const Visit& visit) {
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

  // Turns the buckets' sizes into their first slots. Returns whether all are below kCrowd.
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
    auto start = static_cast<uint32_t>(scan_.before(static_cast<int32_t>(sums * kBothHalves >> 16), total));
#pragma unroll
    for (int pair = 0; pair < kOwnPairs; ++pair) {
      const uint32_t starts = start * kBothHalves + (sizes[pair] << 16);
      pairs_[first ^ pair] = starts;
      start = (starts + sizes[pair]) >> 16;
    }
    return __syncthreads_and((any & ~((kCrowd - 1) * kBothHalves)) == 0) != 0;
  }

  __device__ uint32_t rank_in(uint32_t begin, uint32_t end, uint32_t low_tag) const {
    constexpr uint32_t kAtOnce = 4;
    uint32_t rank = begin;
#pragma unroll 1
    for (uint32_t first = begin; first < end; first += kAtOnce) {
#pragma unroll
      for (uint32_t slot = first; slot != first + kAtOnce; ++slot) {
        rank += ((slot < end ? low_tags_[slot] : low_tag) - low_tag) >> 31;
      }
    }
    return rank;
  }

  union {
    BlockScan scan_;
    uint32_t low_tags_[kOwn * kThreads];
  };
  union {  // 16 bits a bucket.
    uint16_t starts_[kBuckets];
    uint32_t pairs_[kBuckets / 2];
    uint4 quads_[kOwnQuads * kThreads];
  };
};

}  // namespace sparsemla::gpu::selection
