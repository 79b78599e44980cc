// Mass by bin, and two ways to cut a window into bins that follow the order.
#pragma once

#include <cstdint>

#include "backends/cuda/common/sampling/collectives.cuh"
#include "backends/cuda/common/sampling/mass.cuh"
#include "backends/cuda/common/sampling/order.cuh"

namespace sparsemla::gpu::sampling {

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
    steps_per_unit_ = power_of_two(-step_exponent);
    origin_ = kWholeNumbers + ceilf(__fmul_ru(best, steps_per_unit_));
    tail_ = min(bin(floor), kBins - 1);
  }

  // For a value above the tail.
  __device__ int bin(float value) const {
    return __float_as_int(__fmaf_rd(value, -steps_per_unit_, origin_)) - __float_as_int(kWholeNumbers);
  }

  __device__ int tail() const { return tail_; }

  // The largest value of a bin.
  __device__ float edge(int bin) const { return (origin_ - kWholeNumbers - static_cast<float>(bin)) * step_; }

  __device__ Window window(int bin) const {
    return {place_of(key_of(edge(bin)), 0), bin == tail_ ? UINT64_MAX : place_of(key_of(edge(bin + 1)), 0) - 1};
  }

 private:
  static constexpr float kWholeNumbers = 0x1p23F;  // From here to twice this, floats are one apart.

  __device__ static int exponent(float value) { return (__float_as_int(value) >> 23 & 0xFF) - 127; }

  float step_;
  float steps_per_unit_;
  float origin_;
  int tail_;
};

// Equal steps of place: a digit of a radix search. Each narrows a window at least 512 times, whatever the values.
class PlaceBins {
 public:
  // A bin is an aligned run of at least 2^least_shift places.
  __device__ PlaceBins(Window window, int least_shift) {
    shift_ = max(64 - __clzll(static_cast<int64_t>(window.last - window.first)) - kBinBits, least_shift);
    if ((window.last >> shift_) - (window.first >> shift_) >= kBins) ++shift_;
    origin_ = window.first >> shift_;
  }

  __device__ int bin(Place place) const { return static_cast<int>((place >> shift_) - origin_); }
  __device__ Window window(int bin) const { return {(origin_ + bin) << shift_, ((origin_ + bin + 1) << shift_) - 1}; }

 private:
  int shift_;
  Place origin_;
};

struct Pick {
  int bin;
  Mass before;  // The mass of the earlier bins.
};

// Each block of a team fills its own histogram. A search reads the sums of groups of bins from all of them, then the
// bins of one group.
class Histogram {
 public:
  // Lanes that add to one bin take turns, so each lane has two spare bins of its own. No search reads them.
  static constexpr int kSpareBins = 2 * kWarpSize;
  __device__ static int spare_bin(int which) { return kBins + which * kWarpSize + lane_index(); }

  // A barrier must follow.
  __device__ void clear() {
#pragma unroll
    for (int first = 0; first < kBins + kSpareBins; first += kThreads) {
      const int bin = first + threadIdx.x;
      if (first < kBins || bin < kBins + kSpareBins) low_[bin] = high_[bin] = 0;
    }
  }

  // Shared memory has no 64-bit addition, so the carry is a second one. In a peaked row it is rare.
  template <int kCount>
  __device__ void add(const int (&bins)[kCount], const Mass (&masses)[kCount]) {
    uint32_t highs[kCount];
    uint32_t any = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      highs[i] = static_cast<uint32_t>((masses[i] + atomicAdd(&low_[bins[i]], static_cast<uint32_t>(masses[i]))) >> 32);
      any |= highs[i];
    }
    if (any == 0) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) atomicAdd(&high_[bins[i]], highs[i]);
  }

  __device__ void add(int bin, Mass mass) { add<1>({bin}, {mass}); }

  __device__ Mass own_mass(int bin) const { return Mass{high_[bin]} << 32 | low_[bin]; }

  // Ends the filling.
  __device__ void seal(const Team& team) {
    const int lane = lane_index();
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kGroups; first += kWarps) {
      const int group = first + warp_index();
      const Mass mass = warp_sum(own_mass(group * kWarpSize + lane));
      if (lane == 0) own_groups_[group] = mass;
    }
    team.sync_shared();
    if (warp_index() == 0) {
      through_group_[lane] = warp_prefix_sum(team_sum(team, [=](const Histogram& h) { return h.own_groups_[lane]; }));
    }
    __syncthreads();
  }

  __device__ Mass total() const { return through_group_[kGroups - 1]; }

  // The first bin at which the running sum reaches `target`, which is in [1, total]. A barrier must come between picks.
  __device__ Pick pick(const Team& team, Mass target) {
    if (warp_index() == 0) {
      const int group = __popc(__ballot_sync(kAllLanes, through_group_[lane_index()] < target));
      const int bin = group * kWarpSize + lane_index();
      const Mass mass = team_sum(team, [=](const Histogram& h) { return h.own_mass(bin); });
      const Mass through = (group > 0 ? through_group_[group - 1] : 0) + warp_prefix_sum(mass);
      if (through - mass < target && target <= through) picked_ = {bin, through - mass};
    }
    __syncthreads();
    return picked_;
  }

 private:
  static constexpr int kGroups = kBins / kWarpSize;
  static_assert(kGroups == kWarpSize && kGroups % kWarps == 0);

  template <class Read>
  __device__ Mass team_sum(const Team& team, Read read) const {
    if (team.alone()) return read(*this);
    constexpr int kInFlight = 8;
    Mass sum = 0;
#pragma unroll 1
    for (int first = 0; first < team.size; first += kInFlight) {
      Mass parts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) parts[i] = first + i < team.size ? read(*team.shared_of(first + i, this)) : 0;
#pragma unroll
      for (const Mass part : parts) sum += part;
    }
    return sum;
  }

  uint32_t low_[kBins + kSpareBins];
  uint32_t high_[kBins + kSpareBins];
  Mass own_groups_[kGroups];
  Mass through_group_[kGroups];  // For the whole team.
  Pick picked_;
};

}  // namespace sparsemla::gpu::sampling
