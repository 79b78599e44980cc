// Draws from a row's head without reading the row again. The tail's f32 sum puts Z within a narrow range, and the token
// never falls as Z rises. So if both ends of the range draw the same token, it is the one that exact sums draw.
// All threads of the cluster take part, and all get the same result.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/rank.cuh"
#include "backends/cuda/sampling/choose.cuh"
#include "backends/cuda/sampling/head.cuh"

namespace sparsemla::gpu::sampling {

inline constexpr SortKey kAmbiguous = UINT64_MAX - 1;

// The histogram's last two groups of bins are not searched.
inline constexpr int kHeadGroups = kBins / kWarpSize - 2;
inline constexpr int kBelowFloorGroup = kHeadGroups;
inline constexpr int kTailGroup = kHeadGroups + 1;

// A tail of this mass is too heavy for the head to matter. It also stands for one whose sum cannot be trusted.
inline constexpr float kHeavyTail = 0x1p50F;

// Equal steps of value, from the best logit to the floor.
class HeadBins {
 public:
  __device__ HeadBins() : best_(storage().stats.best) {
    floor_ = fmaxf(storage().stats.head_floor, best_ - storage().filters.search_depth);
    slope_ = __fdividef(kLast, best_ - floor_);
  }

  __device__ bool usable() const { return floor_ < best_ && best_ < kInfinity; }

  __device__ int bin(float value) const {
    return value >= floor_ ? min(__float2int_rz((best_ - value) * slope_), kLast)
                           : kBelowFloorGroup * kWarpSize + lane_index();
  }

  // About the largest value of a bin.
  __device__ float edge(int bin) const { return best_ - __fdividef(static_cast<float>(bin), slope_); }

 private:
  static constexpr int kLast = kHeadGroups * kWarpSize - 1;

  float best_;
  float floor_;
  float slope_;
};

// Calls visit(values, row) for kCount entries of this thread's column at a time, which are kWarps rows apart. A value
// past the column's end is -inf.
template <class T, int kCount, class Visit>
__device__ __forceinline__ void scan_head(Visit visit) {
  const int length = storage().head.lengths[lane_index()];
  const HeadRow* rows = head_rows<T>();
#pragma unroll 1
  for (int row = warp_index(); row < length; row += kCount * kWarps) {
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = row + i * kWarps < length ? rows[row + i * kWarps].values[lane_index()] : -kInfinity;
    }
    visit(values, row);
  }
}

template <class T>
__device__ __forceinline__ void bin_head(const HeadBins& bins) {
  constexpr int kAtOnce = 4;
  Histogram& histogram = storage().root;
  const MassFunction mass_fn = softmax();
  const float unit = storage().head.tail_unit;
  const float estimate = tail_weights()[threadIdx.x] * mass_fn.weight(unit) * kUnitMass;
  histogram.add(kTailGroup * kWarpSize + lane_index(), __float2ull_rn(fminf(estimate, kHeavyTail)));
  scan_head<T, kAtOnce>([&](const float(&values)[kAtOnce], int /*row*/) {
    int chosen[kAtOnce];
    Limbs masses[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      chosen[i] = bins.bin(values[i]);
      masses[i] = mass_fn.limbs(values[i]);
    }
    histogram.add(chosen, masses);
  });
  scan_edits<T>({0, kNotFound - 1},
                [&](SortKey edit) { histogram.add(bins.bin(value_at(edit)), mass_fn.mass(value_at(edit))); });
  histogram.publish(Cluster::current());
}

// A logit's term in the tail's sum and its integer mass round their exponents, which with the exponentials and the
// additions puts them within 5.4e-6 of each other down to 2^-22 of the best. With the rounding to an integer, the rest
// of the difference is under one unit.
__device__ __forceinline__ MassRange range_of_total(Mass total, Mass tail, int32_t vocabulary) {
  const Mass error = (3 * tail >> 19) + vocabulary + kMaxClusterSize * kThreads;
  return {total - error, total + error};
}

// For four warps, which find the bins of the earliest and the latest draw, and of the earliest and the latest end of
// the nucleus. Without top_p the last two repeat the second. `exact_total` is Z, or 0 if that is not known.
__device__ __forceinline__ void find_head_bins(const HeadBins& bins, Mass exact_total, int32_t vocabulary) {
  Storage& shared = storage();
  const Filters& filters = shared.filters;
  const Mass through = shared.root.through_groups(Cluster::current());
  const Mass searchable = __shfl_sync(kAllLanes, through, kHeadGroups - 1);
  const Mass total = __shfl_sync(kAllLanes, through, kTailGroup);
  const Mass tail = total - __shfl_sync(kAllLanes, through, kBelowFloorGroup);
  MassRange needed = exact_total != 0 ? MassRange{exact_total, exact_total} : range_of_total(total, tail, vocabulary);
  Mass most_kept = needed.most;
  if (filters.has_top_p) {
    needed = needed.times(filters.top_p);
    const float edge = bins.edge(Histogram::group_of(through, needed.most) * kWarpSize - 1);
    most_kept = min_of(needed.most + softmax().mass(edge), searchable);
  }
  const MassRange draw = MassRange{needed.least, most_kept}.times(filters.draw);
  const MassRange last = filters.has_top_p ? needed : MassRange{draw.most, draw.most};
  const bool is_in_head = last.most <= searchable && tail < static_cast<Mass>(kHeavyTail);
  if (threadIdx.x == 0) shared.head.needed = shared.head.kept = is_in_head ? needed : MassRange{};
  if (!is_in_head) return;
  const MassRange targets = warp_index() < 2 ? draw : last;
  shared.root.find_in_warp(Cluster::current(), through, warp_index() % 2 == 0 ? targets.least : targets.most,
                           shared.head.bins[warp_index()]);
}

// Collects the logits of both runs of bins.
template <class T>
__device__ __forceinline__ void gather_head(const HeadBins& bins) {
  constexpr int kAtOnce = 4;
  const ThresholdBin* ends = storage().head.bins;
  const int4 runs = {ends[0].bin, ends[1].bin, ends[2].bin, ends[3].bin};
  const auto is_wanted = [&](float value) {
    const int bin = bins.bin(value);
    return bin >= runs.x && bin <= runs.w && (bin <= runs.y || bin >= runs.z);
  };
  scan_head<T, kAtOnce>([&](const float(&values)[kAtOnce], int first_row) {
    uint32_t wanted = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) wanted |= is_wanted(values[i]) ? 1U << i : 0;
#pragma unroll 1
    for (; wanted != 0; wanted &= wanted - 1) {
      const HeadRow& row = head_rows<T>()[first_row + (__ffs(static_cast<int>(wanted)) - 1) * kWarps];
      append_to_list(make_sort_key(key_of(row.values[lane_index()]), position_of_tag<T>(row.tags[lane_index()])));
    }
  });
  scan_edits<T>({0, kNotFound - 1}, [&](SortKey edit) {
    if (is_wanted(value_at(edit))) append_to_list(edit);
  });
}

// Sorts the list and gives each thread one entry. The bins between the two runs are missing from it, so the draw counts
// from its start and the nucleus from its end.
__device__ __forceinline__ SortKey draw_from_list(int listed) {
  static_assert(2 * kThreads <= kListCapacity);
  Storage& shared = storage();
  Head& head = shared.head;
  SortKey* sorted = shared.list + kThreads;
  rank_entries<kThreads, SmallestFirst>(shared.list, listed, [&](int32_t rank, SortKey key) { sorted[rank] = key; });
  if (threadIdx.x == kThreads - 1) head.token = kAmbiguous;
  __syncthreads();
  const bool has_entries = warp_index() * kWarpSize < listed;
  Mass mass = 0;
  Mass through = 0;
  if (has_entries) {
    if (static_cast<int>(threadIdx.x) < listed) mass = softmax().mass(value_at(sorted[threadIdx.x]));
    through = warp_prefix_sum(mass);
    if (lane_index() == kWarpSize - 1) head.warp_masses[warp_index()] = through;
  }
  __syncthreads();
  const auto reaches = [&](Mass sum, Mass target) { return sum - mass < target && target <= sum; };
  if (has_entries) {
    Mass total = 0;
#pragma unroll 1
    for (int warp = 0; warp * kWarpSize < listed; ++warp) {
      if (warp == warp_index()) through += total;
      total += head.warp_masses[warp];
    }
    const Mass sum = head.bins[3].through - total + through;
    if (shared.filters.has_top_p && reaches(sum, head.needed.least)) head.kept.least = sum;
    if (shared.filters.has_top_p && reaches(sum, head.needed.most)) head.kept.most = sum;
  }
  __syncthreads();
  if (has_entries) {
    const MassRange draw = head.kept.times(shared.filters.draw);
    const Mass sum = head.bins[0].before + through;
    if (reaches(sum, draw.least) && reaches(sum, draw.most) && sum <= head.bins[1].through) {
      head.token = sorted[threadIdx.x];
    }
  }
  __syncthreads();
  return head.token;
}

// After bin_head. Returns the token, kNotFound or kAmbiguous.
template <class T>
__device__ __forceinline__ SortKey search_head(Mass exact_total, int32_t vocabulary) {
  if (warp_index() < 4) find_head_bins(HeadBins(), exact_total, vocabulary);
  __syncthreads();
  if (storage().head.needed.most == 0) {
    Cluster::current().sync_shared();  // The general search overwrites the histogram.
    return kNotFound;
  }
  gather_head<T>(HeadBins());
  const uint32_t listed = join_lists();
  arrive_after_reading();
  const SortKey token = listed <= kThreads ? draw_from_list(static_cast<int>(listed)) : kNotFound;
  await_readers();
  return token;
}

template <class T>
__device__ __noinline__ SortKey search_head_with_exact_total() {
  if (threadIdx.x == 0) storage().gathered = storage().pulled = 0;
  const SortKey token = search_head<T>(sum_row_mass<T>(all_candidates(), softmax()), 0);
  return token != kAmbiguous ? token : kNotFound;
}

// Returns the token, or kNotFound, after which the general search may start.
template <class T>
__device__ __forceinline__ SortKey choose_from_head(int32_t vocabulary) {
  if (!HeadBins().usable()) return kNotFound;
  bin_head<T>(HeadBins());
  const SortKey token = search_head<T>(0, vocabulary);
  return token != kAmbiguous ? token : search_head_with_exact_total<T>();
}

}  // namespace sparsemla::gpu::sampling
