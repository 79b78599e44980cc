// Finds where in the order a running sum reaches a target, without sorting. Histograms narrow a window until its
// members fit in the list. All threads of the team take part, and all get the same results.
#pragma once

#include "backends/cuda/sampling/list_search.cuh"
#include "backends/cuda/sampling/passes.cuh"

namespace sparsemla::gpu::sampling {

__device__ __forceinline__ ValueBins root_value_bins() {
  const Search& search = storage().search;
  return {value_at(search.members.window.first), fmaxf(search.floor, value_at(search.members.window.last))};
}

// Unless the members are listed this takes a pass over the row. A search must be asked before the next is started.
template <class T>
__device__ __forceinline__ void start_search(const Search& search) {
  __syncthreads();
  if (threadIdx.x == 0) storage().search = search;
  __syncthreads();
  if (search.members.listed != 0) return;
  if (search.members.window.is_one_value()) {
    bin_row_by_place<T>(search.members.window, storage().root);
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
  return members.listed != 0 ? weigh_list(members.listed, members.window) : storage().root.total();
}

// No less than the mass of the member at which a search by value bins reaches `target`.
__device__ __forceinline__ Mass heaviest_at(Mass target) {
  const Pick pick = storage().root.pick(Cluster::current(), target);
  Cluster::current().sync_shared();
  const Mass mass = storage().search.weigher.mass(root_value_bins().edge(pick.bin));
  return mass + (mass >> 16) + 1;  // The fast exponential is not quite monotonic.
}

// The first member at which the running sum reaches `target`, which is at least 1 and at most the total.
template <class T>
__device__ __forceinline__ Found find(Mass target) {
  Storage& shared = storage();
  Members members = shared.search.members;
  if (members.listed == 0) {
    const Pick pick = shared.root.pick(Cluster::current(), target);
    const Window root = shared.search.members.window;
    members.window = root.intersect(root.is_one_value() ? PlaceBins(root, kTileBits).window(pick.bin)
                                                        : root_value_bins().window(pick.bin));
    target -= pick.before;
  }
  while (members.listed == 0) {
    members = gather_row<T>(members.window);
    if (members.listed != 0) break;
    bin_row_by_place<T>(members.window, shared.inner);
    const Pick pick = shared.inner.pick(Cluster::current(), target);
    Cluster::current().sync_shared();  // The next gather overwrites that histogram.
    members.window = members.window.intersect(PlaceBins(members.window, kTileBits).window(pick.bin));
    target -= pick.before;
  }
  if (threadIdx.x == 0) shared.last_listed = members.listed;
  return find_in_list(members.listed, members.window, target);
}

// Keeps what the last `find` gave for `target`, with the next place in its list. A barrier must follow.
__device__ __forceinline__ void keep_guess(const Found& found, Mass target) {
  Guess& guess = storage().guess;
  Place next = UINT64_MAX;
  scan_list(storage().last_listed, {found.place + 1, UINT64_MAX}, [&](Place place) { next = min_of(next, place); });
  next = warp_min(next);
  if (lane_index() == 0 && next != UINT64_MAX) atomicMin(&guess.next, next);
  if (threadIdx.x == 0) guess.place = found.place, guess.through = target + found.excess;
}

}  // namespace sparsemla::gpu::sampling
