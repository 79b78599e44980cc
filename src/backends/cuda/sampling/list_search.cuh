// The end of every search, once the members of its window are listed. Each block does it alone.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/sampling/storage.cuh"

namespace sparsemla::gpu::sampling {

struct Found {
  Place place;
  Mass excess;  // By how much the running sum passes the target there.
};

template <class Visit>
__device__ __forceinline__ void scan_list(int listed, Window window, Visit visit) {
#pragma unroll 1
  for (int slot = threadIdx.x; slot < listed; slot += kThreads) {
    const Place place = storage().list[slot];
    if (window.contains(place)) visit(place);
  }
}

__device__ __forceinline__ Mass weigh_list(int listed, Window window) {
  Mass mass = 0;
  scan_list(listed, window, [&](Place place) { mass += mass_at(place); });
  return storage().reducer.sum(Cluster{}, mass);
}

// Returns the number of members, which are on the shortlist if they fit.
__device__ __forceinline__ int make_shortlist(int listed, Window window) {
  Storage& shared = storage();
  scan_list(listed, window, [&](Place place) {
    const uint32_t slot = atomicAdd(&shared.shortlisted, 1);
    if (slot < kShortlistCapacity) shared.shortlist[slot] = place;
  });
  __syncthreads();
  return static_cast<int>(shared.shortlisted);
}

// Fills `sorted` by comparing all pairs, a few lanes to an entry. A barrier must come between two sorts.
__device__ __forceinline__ void sort_places(const Place* places, int count) {
  constexpr int kLanes = kThreads / kShortlistCapacity;
  const int entry = threadIdx.x / kLanes;
  if (warp_index() * (kWarpSize / kLanes) < count) {
    const Place place = places[entry];
    int earlier = 0;
#pragma unroll 1
    for (int first = threadIdx.x % kLanes; first < count; first += 8 * kLanes) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int slot = first + i * kLanes;
        const Place other = places[slot];  // Not under the condition, so that the loads overlap.
        earlier += other < place && slot < count ? 1 : 0;
      }
    }
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) earlier += __shfl_xor_sync(kAllLanes, earlier, distance);
    if (threadIdx.x % kLanes == 0 && entry < count) storage().sorted[earlier] = place;
  }
  __syncthreads();
}

// The running sums of the first `count` sorted places, in the registers of a warp.
class RunningSums {
 public:
  __device__ RunningSums(int count, Weigher weigher) {
    Mass sum = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const Mass mass = weigher.mass(value_at(storage().sorted[entry(i)]));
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

  // The mass up to a place that the first entry does not come after.
  __device__ Mass up_to(Place place, int count) const {
    return through(count_entries([&](int i) { return entry(i) < count && storage().sorted[entry(i)] <= place; }) - 1);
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

// The first member at which the running sum reaches `target`, which is at least 1 and at most their total.
__device__ __forceinline__ Found find_in_list(int listed, Window window, Mass target) {
  Storage& shared = storage();
  int count = listed;
  while (count > kShortlistCapacity) {
    Extent extent;
    scan_list(listed, window, [&](Place place) { extent.include(place); });
    shared.inner.clear();
    window = window.intersect(Extent{shared.reducer.reduce<Minimum>(Cluster{}, extent.minima)}.window());
    if (threadIdx.x == 0) shared.shortlisted = 0;
    const PlaceBins bins(window, 0);
    scan_list(listed, window, [&](Place place) { shared.inner.add(bins.bin(place), mass_at(place)); });
    shared.inner.seal(Cluster{});
    const Pick pick = shared.inner.pick(Cluster{}, target);
    window = window.intersect(bins.window(pick.bin));
    target -= pick.before;
    count = make_shortlist(listed, window);
  }
  sort_places(listed > kShortlistCapacity ? shared.shortlist : shared.list, count);
  return RunningSums(count, shared.search.weigher).find(target);
}

}  // namespace sparsemla::gpu::sampling
