// Finds the sort key at which a running sum of mass reaches a target, without sorting the row. The cluster narrows a
// window with histograms until its members fit in the list, and each CTA then finishes alone in its copy of the list.
// All threads take part, and all get the same results.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/rank.cuh"
#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/sampling/passes.cuh"
#include "backends/cuda/sampling/storage.cuh"

namespace sparsemla::gpu::sampling {

struct Found {
  SortKey sort_key;
  Mass excess;  // By how much the running sum passes the target there.
};

template <class Visit>
__device__ __forceinline__ void scan_list(int listed, Window window, Visit visit) {
  scan_sort_keys(storage().list, listed, window, visit);
}

__device__ __forceinline__ Mass sum_list_mass(int listed, Window window) {
  Mass mass = 0;
  scan_list(listed, window, [&](SortKey sort_key) { mass += mass_at(sort_key); });
  return storage().reducer.sum(Cluster{}, mass);
}

// Returns the number of members, which are on the shortlist if they fit.
__device__ __forceinline__ int make_shortlist(int listed, Window window) {
  Storage& shared = storage();
  scan_list(listed, window, [&](SortKey sort_key) {
    const uint32_t index = atomicAdd(&shared.shortlisted, 1);
    if (index < kShortlistCapacity) shared.shortlist[index] = sort_key;
  });
  __syncthreads();
  return static_cast<int>(shared.shortlisted);
}

// Fills `sorted`. A barrier must come between two sorts.
__device__ __forceinline__ void sort_short_list(const SortKey* sort_keys, int count) {
  const auto store = [](int32_t rank, SortKey sort_key) { storage().sorted[rank] = sort_key; };
  rank_entries<kThreads, SmallestFirst>(sort_keys, count, store);
  __syncthreads();
}

// The running sums of the first `count` keys of `sorted`, in the registers of a warp.
class RunningSums {
 public:
  __device__ RunningSums(int count, MassFunction mass_fn) {
    Mass sum = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const Mass mass = mass_fn.mass(value_at(storage().sorted[entry(i)]));
      through_[i] = sum += entry(i) < count ? mass : 0;
    }
    const Mass before = warp_prefix_sum(sum) - sum;
#pragma unroll
    for (Mass& through : through_) through += before;
  }

  __device__ Mass through(int index) const {
    Mass sum = through_[0];
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) sum = i <= index % kPerLane ? through_[i] : sum;
    return __shfl_sync(kAllLanes, sum, index / kPerLane);
  }

  __device__ Mass total() const { return through(kShortlistCapacity - 1); }

  // The mass up to a sort key that the first entry does not come after.
  __device__ Mass up_to(SortKey sort_key, int count) const {
    return through(count_entries([&](int i) { return entry(i) < count && storage().sorted[entry(i)] <= sort_key; }) -
                   1);
  }

  __device__ Found find(Mass target) const {
    const int index = min(count_entries([&](int i) { return through_[i] < target; }), kShortlistCapacity - 1);
    return {storage().sorted[index], through(index) - target};
  }

 private:
  static constexpr int kPerLane = kShortlistCapacity / kWarpSize;

  __device__ static int entry(int i) { return lane_index() * kPerLane + i; }

  template <class Test>
  __device__ static int count_entries(Test test) {
    uint32_t count = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) count += test(i) ? 1 : 0;
    return static_cast<int>(Sum::of_warp(count));
  }

  Mass through_[kPerLane];
};

__device__ __forceinline__ Found find_in_short_list(bool shortlisted, int count, Mass target) {
  Storage& shared = storage();
  sort_short_list(shortlisted ? shared.shortlist : shared.list, count);
  return RunningSums(count, shared.search.mass_fn).find(target);
}

// For the one kernel that spills registers if that is inlined.
__device__ __noinline__ inline Found find_in_short_list_apart(bool shortlisted, int count, Mass target) {
  return find_in_short_list(shortlisted, count, target);
}

// The first member at which the running sum reaches `target`, which is at least 1 and at most their total.
template <class T>
__device__ __forceinline__ Found find_in_list(int listed, Window window, Mass target) {
  Storage& shared = storage();
  int count = listed;
  while (count > kShortlistCapacity) {
    KeyBounds bounds;
    scan_list(listed, window, [&](SortKey sort_key) { bounds.include(sort_key); });
    shared.inner.clear();
    window = window.intersect(KeyBounds{shared.reducer.reduce<Minimum>(Cluster{}, bounds.minima)}.window());
    if (threadIdx.x == 0) shared.shortlisted = 0;
    const RadixBins bins(window, 0);
    scan_list(listed, window, [&](SortKey sort_key) { shared.inner.add(bins.bin(sort_key), mass_at(sort_key)); });
    shared.inner.finalize(Cluster{});
    const ThresholdBin threshold = shared.inner.find_threshold(Cluster{}, target);
    window = window.intersect(bins.window(threshold.bin));
    target -= threshold.before;
    count = make_shortlist(listed, window);
  }
  const bool shortlisted = listed > kShortlistCapacity;
#if __CUDA_ARCH__ < 900
  if constexpr (!kIsAdjusted<T>) return find_in_short_list_apart(shortlisted, count, target);
#endif
  return find_in_short_list(shortlisted, count, target);
}

__device__ __forceinline__ ValueBins root_value_bins() {
  const Search& search = storage().search;
  return {value_at(search.members.window.first), fmaxf(search.floor, value_at(search.members.window.last))};
}

// Unless the members are listed, this takes a pass over the row. `find` must be called before the next search starts.
template <class T>
__device__ __forceinline__ void start_search(const Search& search) {
  __syncthreads();
  if (threadIdx.x == 0) storage().search = search;
  __syncthreads();
  if (search.members.listed != 0) return;
  if (search.members.window.is_one_value()) {
    bin_row_by_radix<T>(search.members.window, storage().root);
  } else {
    bin_row_by_value<T>(search.members.window, root_value_bins());
  }
}

// For a search by count whose list, if any, holds only members.
__device__ __forceinline__ Mass total_count() {
  return storage().search.members.listed != 0 ? storage().search.members.listed : storage().root.total();
}

__device__ __forceinline__ Mass total_mass() {
  const Members members = storage().search.members;
  return members.listed != 0 ? sum_list_mass(members.listed, members.window) : storage().root.total();
}

// No less than the mass of the member at which a search by value bins reaches `target`.
__device__ __forceinline__ Mass max_mass_at(Mass target) {
  const ThresholdBin threshold = storage().root.find_threshold(Cluster::current(), target);
  Cluster::current().sync_shared();
  const Mass mass = storage().search.mass_fn.mass(root_value_bins().edge(threshold.bin));
  return mass + (mass >> 16) + 1;  // The fast exponential is not quite monotonic.
}

// The first member at which the running sum reaches `target`, which is at least 1 and at most the total.
template <class T>
__device__ __forceinline__ Found find(Mass target) {
  Storage& shared = storage();
  Members members = shared.search.members;
  if (members.listed == 0) {
    const ThresholdBin threshold = shared.root.find_threshold(Cluster::current(), target);
    const Window root = shared.search.members.window;
    members.window = root.intersect(root.is_one_value() ? RadixBins(root, kTileBits).window(threshold.bin)
                                                        : root_value_bins().window(threshold.bin));
    target -= threshold.before;
  }
  while (members.listed == 0) {
    members = gather_row<T>(members.window);
    if (members.listed != 0) break;
    bin_row_by_radix<T>(members.window, shared.inner);
    const ThresholdBin threshold = shared.inner.find_threshold(Cluster::current(), target);
    Cluster::current().sync_shared();  // The next gather overwrites that histogram.
    members.window = members.window.intersect(RadixBins(members.window, kTileBits).window(threshold.bin));
    target -= threshold.before;
  }
  if (threadIdx.x == 0) shared.last_listed = members.listed;
  return find_in_list<T>(members.listed, members.window, target);
}

// Keeps what the last `find` gave for `target`, with the next sort key in its list. A barrier must follow.
__device__ __forceinline__ void keep_speculation(const Found& found, Mass target) {
  SpeculativeDraw& speculation = storage().speculation;
  SortKey next = UINT64_MAX;
  scan_list(storage().last_listed, {found.sort_key + 1, UINT64_MAX},
            [&](SortKey sort_key) { next = min_of(next, sort_key); });
  next = warp_min(next);
  if (lane_index() == 0 && next != UINT64_MAX) atomicMin(&speculation.next, next);
  if (threadIdx.x == 0) speculation.sort_key = found.sort_key, speculation.through = target + found.excess;
}

}  // namespace sparsemla::gpu::sampling
