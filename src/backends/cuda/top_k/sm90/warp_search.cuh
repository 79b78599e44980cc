// The search for the k best columns of a row by one warp, for a kernel whose warps are few and have many registers. It
// takes longer for a row than the search by a cluster, but less of an SM's time, since it has no barrier.
//
// A histogram over a window of sampled values finds the threshold bin. That bin's keys are then binned again until the
// cutoff is exact, which one pass usually does. A last pass lists the columns in their order.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/top_k/histogram.cuh"
#include "backends/cuda/top_k/sm90/item_marks.cuh"
#include "backends/cuda/top_k/sm90/warp_items.cuh"

namespace sparsemla::gpu::top_k::sm90 {

// In shared memory, for each warp.
struct WarpSearchStorage {
  static constexpr int kBins = kWarpSize * kWarpSize;
  static_assert(ItemMarks::kWords <= kBins && kMaxListedGroups % Batch::kGroups == 0);

  alignas(16) uint32_t counts[kBins];  // And later the marks.
  int32_t groups[kMaxListedGroups];
};

class WarpSearch {
 public:
  // The columns go to `data[0]`, `data[stride]` and so on.
  struct Output {
    int32_t* data;
    uint32_t stride;
  };

  __device__ __forceinline__ WarpSearch(WarpSearchStorage& shared, int lane) : shared_(shared), lane_(lane) {}

  // Returns the number of results. `maxima` is optional, and gets -inf around the row's. If too few scores are above
  // -inf, the first other columns that pass `is_candidate` make up for them.
  template <class IsCandidate>
  __device__ __forceinline__ int32_t select(const Row<float>& row, float* maxima, int32_t wanted, Output output,
                                            const IsCandidate& is_candidate) {
    bool by_groups = maxima != nullptr && searches_by_groups(row.columns.size(), wanted, 1);
    if (by_groups) pad_maxima(maxima, row.groups());
    WarpItems items = WarpItems::of(by_groups ? Row<float>{maxima, row.groups()} : row, shared_.groups, lane_);
    const LinearBinner binner = guess_binner(items, wanted);
#pragma unroll 1
    for (;; by_groups = false) {
      items.prefetch();
      const int32_t room = by_groups ? min(wanted + kSpareGroups, kMaxListedGroups) : wanted;
      const Cutoff cutoff = find_cutoff(items, binner, wanted, room - wanted);
      if (by_groups && cutoff.is_short()) {
        items = WarpItems::of(row, shared_.groups, lane_);
        continue;
      }
      const int32_t count = list(items, cutoff, by_groups ? Output{shared_.groups, 1} : output, room, is_candidate);
      __syncwarp();
      if (!by_groups || count == 0) return count;
      items = {row.data, shared_.groups, true, 0, count, lane_};
    }
  }

 private:
  static constexpr int kBins = WarpSearchStorage::kBins;
  static constexpr int kSpareGroups = 64;  // Keeping a few groups too many costs less than a second pass.
  static constexpr uint32_t kInfinityKey = 0xFF800000;

  // Keeps the items that have at least this key, and the first `ties` of those with the key below it.
  struct Cutoff {
    uint32_t key;
    int32_t ties;

    // Whether too few items are eligible. The ties are then those that are not.
    __device__ bool is_short() const { return key == kLowestFiniteKey && ties > 0; }
  };

  struct Bin {
    uint32_t index;  // 0 if too few items were counted.
    int32_t above;
    int32_t inside;
  };

  struct KeyRange {
    uint32_t lowest;
    uint32_t highest;
  };

  __device__ __forceinline__ void pad_maxima(float* maxima, Range groups) const {
    const int32_t edge = lane_ < kGroupColumns ? groups.begin : groups.end - 1;
    const int32_t group = (edge & -kGroupColumns) + lane_ % kGroupColumns;
    if (!groups.contains(group)) maxima[group] = -kInfinity;
    __syncwarp();
  }

  // Each lane takes the best of so many samples that the lowest of those is almost never among the wanted.
  __device__ __forceinline__ LinearBinner guess_binner(const WarpItems& items, int32_t wanted) const {
    constexpr int kMostQuads = 6;
    float best = -kInfinity;
#pragma unroll
    for (int quad = 0; quad < kMostQuads; ++quad) {
      const float4 sample = items.sample((quad * kWarpSize + lane_ + 1) * 0x9E3779B9);
      const bool counts = quad == 0 || int64_t{wanted} * 6 * (quad + 1) <= items.size();
      if (counts) best = fmaxf(fmaxf(best, fmaxf(sample.x, sample.y)), fmaxf(sample.z, sample.w));
    }
    const float low = value_of_key(warp_min(best > -kInfinity ? float_key(best) : kInfinityKey));
    return LinearBinner::of_window(low, 2 * (value_of_key(warp_max(float_key(best))) - low), 0x1p-6F);
  }

  // It may keep up to `spare` items too many.
  __device__ __forceinline__ Cutoff find_cutoff(const WarpItems& items, LinearBinner binner, int32_t wanted,
                                                int32_t spare) const {
    count_by_value(items, binner);
    Bin bin = threshold_bin(wanted);
    KeyRange range{first_key_in(binner, bin.index), first_key_in(binner, bin.index + 1) - 1};
    if (bin.index == 0) bin.inside = INT32_MAX;  // It has those that are not eligible too.
    wanted -= bin.above;
#pragma unroll 1
    while (bin.inside > wanted + spare) {
      const int shift = max(22 - __clz(static_cast<int>(range.highest - range.lowest)), 0);
      static_assert(kBins == 1 << (32 - 22));
      const KeyRange found = count_by_key(items, range, shift);
      bin = threshold_bin(wanted);
      if (bin.above + bin.inside < wanted) return {range.lowest, wanted - bin.above - bin.inside};
      wanted -= bin.above;
      const uint32_t first = range.lowest + (bin.index << shift);
      range = {max(first, found.lowest), first + min(found.highest - first, (1U << shift) - 1)};
      if (range.lowest == range.highest && bin.inside > wanted + spare) return {range.lowest + 1, wanted};
    }
    return {range.lowest, 0};
  }

  // The lowest eligible key in this bin or above, or the one after the last.
  __device__ __forceinline__ uint32_t first_key_in(LinearBinner binner, uint32_t bin) const {
    uint32_t below = kLowestFiniteKey - 1;
#pragma unroll 1
    for (int shift = 30; shift >= 0; shift -= 5) {
      const uint64_t key = below + (uint64_t{lane_ + 1U} << shift);
      const bool is_below =
          key <= kInfinityKey && binner.biased_bin<kBins - 1>(value_of_key(key)) - LinearBinner::kBias < bin;
      below += __popc(__ballot_sync(kAllLanes, is_below)) << shift;
    }
    return below + 1;
  }

  __device__ __forceinline__ void clear_counts() const {
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kBins / 4; first += kWarpSize)
      reinterpret_cast<uint4*>(shared_.counts)[first + lane_] = {};
    __syncwarp();
  }

  __device__ __forceinline__ void count_by_value(const WarpItems& items, LinearBinner binner) const {
    clear_counts();
    const BiasedCounter counter(shared_.counts);
    items.for_each_batch([&](int32_t, const Batch& batch) {
#pragma unroll
      for (const float4& quad : batch.quads) {
        for (const float value : {quad.x, quad.y, quad.z, quad.w}) counter.count(binner.biased_bin<kBins - 1>(value));
      }
    });
  }

  // Counts the items in `range`, and returns the range that their keys really span.
  __device__ __forceinline__ KeyRange count_by_key(const WarpItems& items, KeyRange range, int shift) const {
    clear_counts();
    const float low = value_of_key(range.lowest);
    const float high = value_of_key(range.highest);
    const float middle = 0.5F * low + 0.5F * high;
    const float reach = fmaxf(high - middle, middle - low);
    KeyRange found{UINT32_MAX, 0};
    items.for_each_batch([&](int32_t, const Batch& batch) {
      // Few are in the range, so they are picked out first. The distance keeps most of that off the slower pipe.
      uint32_t near = 0;
#pragma unroll
      for (int index = 0; index < Batch::kQuads; ++index) {
        const float4& quad = batch.quads[index];
        const auto distance = [&](float value) { return fabsf(value - middle); };
        const float least = fminf(fminf(distance(quad.x), distance(quad.y)), fminf(distance(quad.z), distance(quad.w)));
        near |= least > reach ? 0 : 1U << index;
      }
#pragma unroll 1
      for (near = __reduce_or_sync(kAllLanes, near); near != 0; near &= near - 1) {
        const float4 quad = batch.pick(__ffs(static_cast<int>(near)) - 1);
        for (const float value : {quad.x, quad.y, quad.z, quad.w}) {
          const uint32_t key = float_key(value);
          if (key < range.lowest || key > range.highest) continue;
          atomicAdd(&shared_.counts[(key - range.lowest) >> shift], 1);
          found = {min(found.lowest, key), max(found.highest, key)};
        }
        __syncwarp();
      }
    });
    return {warp_min(found.lowest), warp_max(found.highest)};
  }

  // First among sets of 32 bins, then within one.
  __device__ __forceinline__ Bin threshold_bin(int32_t wanted) const {
    const auto among_lanes = [&](int32_t own, int32_t above) {
      int32_t from_here = own;
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int32_t higher = __shfl_down_sync(kAllLanes, from_here, distance);
        if (lane_ + distance < kWarpSize) from_here += higher;
      }
      const int index = __popc(__ballot_sync(kAllLanes, lane_ > 0 && above + from_here >= wanted));
      return Bin{static_cast<uint32_t>(index), above + warp_sum(lane_ > index ? own : 0),
                 warp_sum(lane_ == index ? own : 0)};
    };
    __syncwarp();
    int32_t own = 0;
#pragma unroll 8
    for (int step = 0; step < kWarpSize; ++step) own += shared_.counts[lane_ * kWarpSize + (step ^ lane_)];
    const Bin set = among_lanes(own, 0);
    const Bin bin = among_lanes(shared_.counts[set.index * kWarpSize + lane_], set.above);
    return {set.index * kWarpSize + bin.index, bin.above, bin.inside};
  }

  // Where requests' rows overlap, scores may change between passes. So it never lists more than there is `room` for.
  template <class IsCandidate>
  __device__ __forceinline__ int32_t list(const WarpItems& items, Cutoff cutoff, Output output, int32_t room,
                                          const IsCandidate& is_candidate) const {
    const ItemMarks marks(shared_.counts, lane_);
    const bool is_short = cutoff.is_short();
    const float least = value_of_key(cutoff.key);
    const float tie = value_of_key(cutoff.key - 1);
    int32_t count = 0;
    __syncwarp();
    items.for_each_batch([&](int32_t first, const Batch& batch) {
      if (cutoff.ties > 0) [[unlikely]] {
        marks.mark(first, batch, [&](float value) {
          return value >= least ? 1.0F : is_short | (value == tie) ? 16.0F : 0.0F;
        });
      } else {
        marks.mark(first, batch, [&](float value) { return value >= least ? 1.0F : 0.0F; });
      }
      const Range marked{first & -ItemMarks::kItems, first + Batch::kItems};
      if (marked.size() < ItemMarks::kItems && marked.end < items.size()) return;
      __syncwarp();
      if (cutoff.ties > 0) [[unlikely]] {
        cutoff.ties -= marks.keep_ties(marked, cutoff.ties, is_short, [&](int32_t item) {
          return item < items.size() && is_candidate(items.column(item));
        });
      }
      count += marks.for_each_kept(marked, room - count, [&](int32_t rank, int32_t item) {
        output.data[(count + rank) * output.stride] = items.column(item);
      });
      __syncwarp();
    });
    return count;
  }

  WarpSearchStorage& shared_;
  int lane_;
};

}  // namespace sparsemla::gpu::top_k::sm90
