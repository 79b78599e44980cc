// Finds where the k best keys of a team end, 12 bits a pass. A pass counts keys in a histogram, and one warp then
// picks one of 64 coarse bins and one of its 64 fine bins from the counts of the whole team.
#pragma once

#include <cstdint>

#include "backends/cuda/common/selection/tile.cuh"
#include "backends/cuda/common/team.cuh"

namespace sparsemla::gpu::selection {

inline constexpr int kDigitBits = 12;
inline constexpr int kBins = 1 << kDigitBits;
inline constexpr int kFanOut = 2 * kWarpSize;
static_assert(kFanOut * kFanOut == kBins);

// A thread block keeps every key from `lowest` up. Where the cut splits equal keys, it keeps every key above
// `highest` and only its first `ties` others.
template <class Key>
struct Cut {
  Key lowest = 0;
  Key highest = 0;
  bool splits_ties = false;
  int32_t ties = 0;
  int32_t first = 0;  // How many items the lower ranks keep.
  int32_t total = 0;  // How many the team keeps.
  bool tile_is_loaded = false;
};

// The bin that holds the last wanted key, or bin 0 if there are too few keys.
struct alignas(16) Boundary {
  int32_t bin;
  int32_t above;         // The team's keys above the bin.
  int32_t above_before;  // Those of the lower ranks.
  int32_t inside;        // The team's keys in the bin.
  int32_t inside_before;
  int32_t inside_here;
};

struct SearchStorage {
  alignas(16) uint32_t bins[kBins + 1];  // The last takes the keys that a pass ignores.
  alignas(8) uint32_t coarse[kFanOut];
  Boundary boundary;
  Mailbox mailbox;
};

class RadixSearch {
 public:
  // For all threads of the cluster. It touches no global memory.
  __device__ explicit RadixSearch(SearchStorage& shared) : shared_(shared) {
    clear_bins(threadIdx.x, blockDim.x);
    shared.mailbox.open(Team::of_cluster());
  }

  // For all threads of the team, with wanted > 0. Leaves the items' last tile loaded.
  template <class Items>
  __device__ Cut<typename Items::Key> find_cut(const Team& team, const Tile<Items>& tile, int32_t wanted) {
    using Key = typename Items::Key;
    int shift = 8 * sizeof(Key) - kDigitBits;
    Key base = 0;
    int32_t above_of_rank = 0;
    count_first_digit(tile);
    for (;;) {
      const Boundary boundary = find_boundary(team, wanted, above_of_rank);
      const Key lowest = base + (static_cast<Key>(boundary.bin) << shift);
      const Key highest = lowest + ((Key{1} << shift) - 1);
      if constexpr (Items::kLowestCompeting != 0) {
        if (lowest < Items::kLowestCompeting) {
          return {.lowest = Items::kLowestCompeting, .first = boundary.above_before, .total = boundary.above};
        }
      }
      const int32_t missing = wanted - boundary.above;
      if (boundary.inside <= missing || shift <= Items::kIdleBits) {
        const int32_t ties = max(missing - boundary.inside_before, 0);
        const int32_t first = boundary.above_before + min(missing, boundary.inside_before);
        return {lowest, highest, ties < boundary.inside_here,
                ties,   first,   min(wanted, boundary.above + boundary.inside)};
      }
      // The last pass has bins to spare. They lie below the boundary, where no count matters.
      shift = max(shift - kDigitBits, 0);
      base = highest + 1 - (Key{kBins} << shift);
      count_digit(tile, base, shift);
    }
  }

 private:
  __device__ void clear_bins(uint32_t thread, uint32_t threads) const {
#pragma unroll 1
    for (uint32_t index = thread; index < kBins / 4; index += threads)
      reinterpret_cast<uint4*>(shared_.bins)[index] = {};
  }

  template <class Items>
  __device__ void count_first_digit(const Tile<Items>& tile) const {
    using Key = typename Items::Key;
    uint32_t* bins = shared_.bins;
#pragma unroll 1
    for (int32_t first = 0; first < tile.end(); first += tile.capacity()) {
      tile.load(first, [&](Key key) { atomicAdd(&bins[key >> (8 * sizeof(Key) - kDigitBits)], 1); });
    }
    if (tile.kTracksAbsent && threadIdx.x == 0) atomicSub(&bins[0], tile.absent());
  }

  // The bins cover the keys from `base` up. All other keys share one more bin, which is cheaper than a branch.
  template <class Items, class Key>
  __device__ void count_digit(const Tile<Items>& tile, Key base, int shift) const {
    uint32_t* bins = shared_.bins;
    const auto bin_of = [&](Key key) { return static_cast<uint32_t>(min(key - base, Key{kBins} << shift) >> shift); };
    const auto count = [&](Key key) { atomicAdd(&bins[bin_of(key)], 1); };
    if (tile.holds_all()) {
      tile.revisit(0, count);
    } else {
#pragma unroll 1
      for (int32_t first = 0; first < tile.end(); first += tile.capacity()) tile.load(first, count);
    }
    if (tile.kTracksAbsent && threadIdx.x == 0) atomicSub(&bins[bin_of(0)], tile.absent());
  }

  // Four threads add up each coarse bin. Neighbouring bins start in different banks.
  __device__ void sum_coarse_bins() const {
    if (threadIdx.x >= 4 * kFanOut) return;
    const uint32_t bin = threadIdx.x / 4;
    const auto* fine = reinterpret_cast<const uint4*>(shared_.bins + bin * kFanOut);
    uint32_t sum = 0;
#pragma unroll
    for (uint32_t part = 0; part < 4; ++part) {
      const uint4 counts = fine[(threadIdx.x % 8) ^ (4 * part)];
      sum += counts.x + counts.y + counts.z + counts.w;
    }
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    if (threadIdx.x % 4 == 0) shared_.coarse[bin] = sum;
  }

  // In the first warp, lane r carries rank r's count of keys above the boundary from pass to pass.
  __device__ Boundary find_boundary(const Team& team, int32_t wanted, int32_t& above_of_rank) {
    __syncthreads();
    sum_coarse_bins();
    __syncthreads();
    const bool chooses = __any_sync(kAllLanes, warp_index() == 0);
    int32_t bin = 0;
    uint2 counts = reinterpret_cast<const uint2*>(shared_.coarse)[lane_index()];
#pragma unroll 1
    for (int fine = 0; fine < 2; ++fine, ++rounds_) {
      if (chooses) {
        int32_t inside_of_rank = 0;
        bin = bin * kFanOut + choose_bin(team, counts, wanted, above_of_rank, inside_of_rank);
        if (fine == 0) counts = reinterpret_cast<const uint2*>(shared_.bins + bin * kFanOut)[lane_index()];
        if (fine == 1) publish(team, bin, above_of_rank, inside_of_rank);
      } else if (fine == 1) {
        clear_bins(threadIdx.x - kWarpSize, blockDim.x - kWarpSize);
      }
      __syncthreads();
    }
    return shared_.boundary;
  }

  __device__ void publish(const Team& team, int32_t bin, int32_t above_of_rank, int32_t inside_of_rank) const {
    const bool before = lane_index() < team.rank;
    const Boundary found{.bin = bin,
                         .above = warp_sum(above_of_rank),
                         .above_before = warp_sum(before ? above_of_rank : 0),
                         .inside = warp_sum(inside_of_rank),
                         .inside_before = warp_sum(before ? inside_of_rank : 0),
                         .inside_here = inside_of_rank};
    if (lane_index() == team.rank) shared_.boundary = found;
  }

  // A warp chooses among 64 bins, two a lane. The ranks exchange how many keys each has from each bin up.
  __device__ int32_t choose_bin(const Team& team, uint2 own, uint32_t wanted, int32_t& above_of_rank,
                                int32_t& inside_of_rank) const {
    const int lane = lane_index();
    const uint32_t from_lower = __shfl_sync(kAllLanes, above_of_rank, team.rank) + warp_suffix_sum(own.x + own.y);
    uint2 all = {from_lower, from_lower - own.x};
    const Mailbox::Slots& slots = shared_.mailbox.all_gather(team, rounds_, all);
    if (!team.alone()) {
      all = {};
#pragma unroll
      for (int rank = 0; rank < kMaxTeamSize; ++rank) {
        const uint2 theirs = slots[rank][lane];
        if (rank < team.size) all = {all.x + theirs.x, all.y + theirs.y};
      }
    }
    const int32_t bin =
        __popc(__ballot_sync(kAllLanes, all.x >= wanted) >> 1) + __popc(__ballot_sync(kAllLanes, all.y >= wanted));
    if (lane < team.size) {
      const auto* from_bin = reinterpret_cast<const int32_t*>(slots[lane]) + bin;
      if (bin < kFanOut - 1) above_of_rank = from_bin[1];
      inside_of_rank = from_bin[0] - above_of_rank;
    }
    return bin;
  }

  SearchStorage& shared_;
  uint32_t rounds_ = 0;
};

}  // namespace sparsemla::gpu::selection
