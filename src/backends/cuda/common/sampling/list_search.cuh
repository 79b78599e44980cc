// The end of every search, once the members of its window are listed. Each block does it alone.
#pragma once

#include <cstdint>

#include "backends/cuda/common/sampling/storage.cuh"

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
  return storage().reducer.sum(Team{}, mass);
}

// Returns the number of members, which are on the shortlist if they fit.
__device__ __forceinline__ int make_shortlist(int listed, Window window) {
  Storage& shared = storage();
  if (threadIdx.x == 0) shared.shortlisted = 0;
  __syncthreads();
  scan_list(listed, window, [&](Place place) {
    const uint32_t slot = atomicAdd(&shared.shortlisted, 1);
    if (slot < kShortlistCapacity) shared.shortlist[slot] = {place, mass_at(place)};
  });
  __syncthreads();
  return static_cast<int>(shared.shortlisted);
}

// Gives each entry its running sum by comparing it with all others, a few lanes to an entry.
__device__ __forceinline__ void sum_shortlist(int count) {
  constexpr int kLanes = kThreads / kShortlistCapacity;
  Storage& shared = storage();
  const int entry = threadIdx.x / kLanes;
  Mass through = 0;
  if (entry < count) {
    const Place place = shared.shortlist[entry].place;
#pragma unroll 4
    for (int slot = threadIdx.x % kLanes; slot < count; slot += kLanes) {
      const Weighed other = shared.shortlist[slot];
      through += other.place <= place ? other.mass : 0;
    }
  }
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) through += __shfl_xor_sync(kAllLanes, through, distance);
  if (threadIdx.x % kLanes == 0) shared.through_shortlist[entry] = through;
  __syncthreads();
}

__device__ __forceinline__ Found find_in_shortlist(int count, Mass target) {
  const Storage& shared = storage();
  uint32_t found = kShortlistCapacity - 1;
#pragma unroll 1
  for (int slot = lane_index(); slot < count; slot += kWarpSize) {
    const Mass through = shared.through_shortlist[slot];
    if (through - shared.shortlist[slot].mass < target && target <= through) found = slot;
  }
  found = Minimum::of_warp(found);
  return {shared.shortlist[found].place, shared.through_shortlist[found] - target};
}

// The first member at which the running sum reaches `target`, which is at least 1 and at most their total.
__device__ __forceinline__ Found find_in_list(int listed, Window window, Mass target) {
  Storage& shared = storage();
  int count = listed;
  for (;;) {
    if (count > kShortlistCapacity) {
      Extent extent;
      scan_list(listed, window, [&](Place place) { extent.include(place); });
      shared.inner.clear();
      window = window.intersect(Extent{shared.reducer.reduce<Minimum>(Team{}, extent.minima)}.window());
      const PlaceBins bins(window, 0);
      scan_list(listed, window, [&](Place place) { shared.inner.add(bins.bin(place), mass_at(place)); });
      shared.inner.seal(Team{});
      const Pick pick = shared.inner.pick(Team{}, target);
      window = window.intersect(bins.window(pick.bin));
      target -= pick.before;
    }
    count = make_shortlist(listed, window);
    if (count <= kShortlistCapacity) break;
  }
  sum_shortlist(count);
  return find_in_shortlist(count, target);
}

}  // namespace sparsemla::gpu::sampling
