// Reductions over the threads that share a row, the histogram of mass, and two ways to divide a window into its bins.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/sampling/order.cuh"
#include "backends/cuda/sampling/plan.h"

namespace sparsemla::gpu::sampling {

struct Minimum {
  static constexpr uint32_t kNeutral = UINT32_MAX;
  __device__ static uint32_t of_warp(uint32_t value) { return __reduce_min_sync(kAllLanes, value); }
};

struct Sum {
  static constexpr uint32_t kNeutral = 0;
  __device__ static uint32_t of_warp(uint32_t value) { return __reduce_add_sync(kAllLanes, value); }
};

template <class Operation>
__device__ __forceinline__ uint4 reduce_warp(uint4 fields) {
  return {Operation::of_warp(fields.x), Operation::of_warp(fields.y), Operation::of_warp(fields.z),
          Operation::of_warp(fields.w)};
}

// Sixteen bits in each 32-bit field, so that the sum over a whole cluster cannot overflow one.
__device__ __forceinline__ uint4 to_fields(Mass mass) {
  const auto field = [mass](int index) { return static_cast<uint32_t>(mass >> (16 * index)) & 0xFFFF; };
  return {field(0), field(1), field(2), field(3)};
}

__device__ __forceinline__ Mass from_fields(uint4 fields) {
  return fields.x + (Mass{fields.y} << 16) + (Mass{fields.z} << 32) + (Mass{fields.w} << 48);
}

using gpu::warp_sum;

__device__ __forceinline__ Mass warp_sum(Mass mass) { return from_fields(reduce_warp<Sum>(to_fields(mass))); }

// For whole warps: adds their masses to a sum in shared memory, modulo 2^64.
__device__ __forceinline__ void add_to_fields(uint4& sum, Mass mass) {
  const uint4 fields = reduce_warp<Sum>(to_fields(mass));
  const int lane = lane_index();
  if (lane < 4)
    atomicAdd(&sum.x + lane, lane < 2 ? (lane == 0 ? fields.x : fields.y) : lane == 2 ? fields.z : fields.w);
}

// Over each kLanes neighbouring lanes.
template <int kLanes>
__device__ __forceinline__ float sum_of_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Shared memory for reductions whose result every thread gets. The cluster must pass a barrier between two of them.
class Reducer {
 public:
  template <class Operation>
  __device__ uint4 reduce(const Cluster& cluster, uint4 fields) {
    constexpr uint32_t kNeutral = Operation::kNeutral;
    const uint4 neutral = {kNeutral, kNeutral, kNeutral, kNeutral};
    const int lane = lane_index();
    fields = reduce_warp<Operation>(fields);
    if (lane == 0) of_warps_[warp_index()] = fields;
    __syncthreads();
    fields = reduce_warp<Operation>(lane < kWarps ? of_warps_[lane] : neutral);
    if (cluster.alone()) return fields;
    if (threadIdx.x == 0) of_cta_ = fields;
    cluster.sync_shared();
    return reduce_warp<Operation>(lane < cluster.size ? *cluster.shared_of(lane, &of_cta_) : neutral);
  }

  // Ends with that barrier.
  __device__ Mass sum(const Cluster& cluster, Mass mass) {
    const uint4 fields = reduce<Sum>(cluster, to_fields(mass));
    cluster.sync_shared();
    return from_fields(fields);
  }

 private:
  uint4 of_warps_[kWarps];
  uint4 of_cta_;
};

inline constexpr int kBinBits = 10;
inline constexpr int kBins = 1 << kBinBits;

// Equal steps of value from `best` down to `floor`, then one bin, the tail, for all that is left. The step is a power
// of two, which makes the edges exact.
class ValueBins {
 public:
  // `best` is finite.
  __device__ ValueBins(float best, float floor) {
    const int step_exponent = max(max(exponent(best - floor) + 1 - kBinBits, exponent(best) - 21), -100);
    step_ = power_of_two(step_exponent);
    slope_ = -kBinWidth * power_of_two(-step_exponent);
    origin_ = __fmaf_rn(ceilf(__fmul_ru(best, power_of_two(-step_exponent))), kBinWidth, kFirstBin);
    tail_ = bin(floor, kBins - 1);
  }

  // The steps go on past the tail, up to the bin `last`, which also takes NaN.
  __device__ int bin(float value, int last) const {
    const float limit = __int_as_float(__float_as_int(kFirstBin) + last);
    return __float_as_int(fminf(__fmaf_rd(value, slope_, origin_), limit)) - __float_as_int(kFirstBin);
  }

  __device__ int tail() const { return tail_; }

  // The largest value of a bin.
  __device__ float edge(int bin) const { return ((origin_ - kFirstBin) / kBinWidth - static_cast<float>(bin)) * step_; }

  __device__ Window window(int bin) const {
    return {make_sort_key(key_of(edge(bin)), 0),
            bin == tail_ ? UINT64_MAX : make_sort_key(key_of(edge(bin + 1)), 0) - 1};
  }

 private:
  // Bins are counted in consecutive floats from 2 on. The bits of 2 fall out of a 32-bit address, which saves a step.
  static constexpr float kFirstBin = 2.0F;
  static constexpr float kBinWidth = 0x1p-22F;

  __device__ static int exponent(float value) { return (__float_as_int(value) >> 23 & 0xFF) - 127; }

  float step_;
  float slope_;
  float origin_;
  int tail_;
};

// Bins of equal width in sort key: one digit of a radix select. Each narrows a window at least 512 times, whatever the
// values.
class RadixBins {
 public:
  // A bin is an aligned run of at least 2^least_shift sort keys.
  __device__ RadixBins(Window window, int least_shift) {
    shift_ = max(64 - __clzll(static_cast<int64_t>(window.last - window.first)) - kBinBits, least_shift);
    if ((window.last >> shift_) - (window.first >> shift_) >= kBins) ++shift_;
    origin_ = window.first >> shift_;
  }

  __device__ int bin(SortKey sort_key) const { return static_cast<int>((sort_key >> shift_) - origin_); }
  __device__ Window window(int bin) const { return {(origin_ + bin) << shift_, ((origin_ + bin + 1) << shift_) - 1}; }

 private:
  int shift_;
  SortKey origin_;
};

struct ThresholdBin {
  int bin;
  Mass before;   // The mass of the earlier bins.
  Mass through;  // With its own.
};

// Each CTA of a cluster fills its own histogram. A search reads the sums of groups of bins from all of them, then the
// bins of one group.
class Histogram {
 public:
  // Room for a run that starts at the last bin. No search reads them.
  static constexpr int kSpareBins = kWarpSize;

  // A barrier must follow.
  __device__ void clear() {
#pragma unroll
    for (int first = 0; first < kBins + kSpareBins; first += kThreads) {
      const int bin = first + threadIdx.x;
      if (first < kBins || bin < kBins + kSpareBins) low_[bin] = high_[bin] = 0;
    }
  }

  // Shared memory has no native 64-bit atomic addition, so the carry takes a second one. In a peaked row that is rare.
  template <int kCount>
  __device__ void add(const int (&bins)[kCount], const Limbs (&masses)[kCount]) {
    uint32_t highs[kCount];
    uint32_t any = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t low = masses[i].low_word();
      highs[i] = ptx::add_carry(low, atomicAdd(&low_[bins[i]], low), masses[i].high_word());
      any |= highs[i];
    }
    if (any == 0) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) atomicAdd(&high_[bins[i]], highs[i]);
  }

  __device__ void add(int bin, Mass mass) {
    const auto high = static_cast<uint32_t>((mass + atomicAdd(&low_[bin], static_cast<uint32_t>(mass))) >> 32);
    if (high != 0) atomicAdd(&high_[bin], high);
  }

  // For one warp, between barriers: moves the mass of the kWarpSize bins from `first` on to that bin.
  __device__ void join_run(int first) {
    const int bin = first + lane_index();
    const Mass sum = warp_sum(own_mass(bin));
    low_[bin] = bin == first ? static_cast<uint32_t>(sum) : 0;
    high_[bin] = bin == first ? static_cast<uint32_t>(sum >> 32) : 0;
  }

  __device__ Mass own_mass(int bin) const { return Mass{high_[bin]} << 32 | low_[bin]; }

  // After the last `add`: lets the cluster read the sums of this CTA's groups of bins.
  __device__ void publish(const Cluster& cluster) {
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kGroups; first += kWarps) {
      const int group = first + warp_index();
      const Mass mass = warp_sum(own_mass(group * kWarpSize + lane_index()));
      if (lane_index() == 0) own_groups_[group] = mass;
    }
    cluster.sync_shared();
  }

  // For a whole warp, after `publish`: the cluster's running sum at the end of each lane's group.
  __device__ Mass through_groups(const Cluster& cluster) const {
    return warp_prefix_sum(cluster_sum(cluster, [](const Histogram& h) { return h.own_groups_[lane_index()]; }));
  }

  // For a whole warp, given those: the group in which the running sum reaches `target`, which is in [1, total].
  __device__ static int group_of(Mass through_groups, Mass target) {
    return __popc(__ballot_sync(kAllLanes, through_groups < target));
  }

  // Likewise: one lane writes the first bin at which it does.
  __device__ void find_in_warp(const Cluster& cluster, Mass through_groups, Mass target, ThresholdBin& found) const {
    const int group = group_of(through_groups, target);
    const int bin = group * kWarpSize + lane_index();
    const Mass mass = cluster_sum(cluster, [=](const Histogram& h) { return h.own_mass(bin); });
    const Mass before = __shfl_sync(kAllLanes, through_groups, group - 1);
    const Mass through = (group > 0 ? before : 0) + warp_prefix_sum(mass);
    if (through - mass < target && target <= through) found = {bin, through - mass, through};
  }

  // After the last `add`, for the next two.
  __device__ void finalize(const Cluster& cluster) {
    publish(cluster);
    if (warp_index() == 0) through_group_[lane_index()] = through_groups(cluster);
    __syncthreads();
  }

  __device__ Mass total() const { return through_group_[kGroups - 1]; }

  // The first bin at which the running sum reaches `target`, which is in [1, total]. A barrier must separate two calls.
  __device__ ThresholdBin find_threshold(const Cluster& cluster, Mass target) {
    if (warp_index() == 0) find_in_warp(cluster, through_group_[lane_index()], target, threshold_);
    __syncthreads();
    return threshold_;
  }

 private:
  static constexpr int kGroups = kBins / kWarpSize;
  static_assert(kGroups == kWarpSize && kGroups % kWarps == 0);

  template <class Read>
  __device__ Mass cluster_sum(const Cluster& cluster, Read read) const {
    if (cluster.alone()) return read(*this);
    constexpr int kInFlight = 8;
    Mass sum = 0;
#pragma unroll 1
    for (int first = 0; first < cluster.size; first += kInFlight) {
      Mass parts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        parts[i] = first + i < cluster.size ? read(*cluster.shared_of(first + i, this)) : 0;
#pragma unroll
      for (const Mass part : parts) sum += part;
    }
    return sum;
  }

  uint32_t low_[kBins + kSpareBins];
  uint32_t high_[kBins + kSpareBins];
  Mass own_groups_[kGroups];
  Mass through_group_[kGroups];  // For the whole cluster.
  ThresholdBin threshold_;
};

}  // namespace sparsemla::gpu::sampling
