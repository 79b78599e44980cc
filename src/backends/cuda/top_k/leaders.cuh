// Guesses where a row's last wanted score lies. Each of 32 leaders is the best of a few samples, so many that about
// half of the leaders are wanted. That is as sharp as several hundred samples, and leaves only 32 values to rank.
#pragma once

#include <cstdint>

#include "backends/cuda/top_k/coders.cuh"

namespace sparsemla::gpu::selection {

// It lives in shared memory. A warp's even and odd lanes each have a leader.
class Leaders {
 public:
  // This thread's sample, or -1. It lies as if at random, so that the order of a row's values does not matter.
  __device__ static int32_t sampled_column(Range columns, int32_t wanted) {
    const uint32_t mixed = (threadIdx.x + 1) * 0x9E3779B9;
    const uint32_t offset = __umulhi((mixed ^ mixed >> 15) * 0x85EBCA6B, columns.size());
    const int member = lane_index() / 2;
    const bool is_needed = member == 0 || (2 * member + 1) * static_cast<float>(wanted) < 1.2F * columns.size();
    return is_needed ? columns.begin + static_cast<int32_t>(offset) : -1;
  }

  // For all threads, each with its sample or -inf. It calls `on_arrival` once the warp's samples are there. It fails
  // where the leaders lie on a plateau, and then still gives a coder, and where too few compete.
  template <class OnArrival>
  __device__ bool guess(bool has_sample, float sample, int32_t columns, int32_t wanted, LinearCoder& coder,
                        const OnArrival& on_arrival) {
    // One warp works this out while the samples are under way.
    if (warp_index() == 0) {
      const Window window = window_for(__popc(__ballot_sync(kAllLanes, has_sample)) / 2, columns, wanted);
      if (lane_index() == 0) window_ = window;
    }
    // A leader's number replaces the last bits of its key, so that no two are equal.
    const uint32_t key = (float_key(sample) & kValueBits) | (2 * warp_index() + lane_index() % 2);
    const uint32_t even = warp_max(lane_index() % 2 == 0 ? key : 0);
    const uint32_t odd = warp_max(lane_index() % 2 == 1 ? key : 0);
    const uint32_t own = lane_index() == 0 ? even : odd;
    if (lane_index() < 2) keys_[2 * warp_index() + lane_index()] = own;
    on_arrival();
    __syncthreads();

    const Window window = window_;
    const uint32_t other = keys_[lane_index()];
    const uint32_t above_even = __ballot_sync(kAllLanes, other > even);
    const uint32_t above_odd = __ballot_sync(kAllLanes, other > odd);
    if (lane_index() < 2) ranked_[__popc(lane_index() == 0 ? above_even : above_odd)] = value_of(own & kValueBits);
    const uint32_t competing = __popc(__ballot_sync(kAllLanes, other >= kLowestFiniteKey));
    __syncthreads();

    const float low = ranked_[min(competing - 1, window.low_rank)];
    coder = LinearCoder::of_window(low, window.stretch * (ranked_[window.high_rank] - low), 0.05F);
    const float* middle = ranked_ + (window.low_rank + window.high_rank) / 2;
    if (isnan(middle[2])) coder = {};
    return __all_sync(kAllLanes, middle[-2] > middle[2]);
  }

 private:
  static constexpr int kLeaders = 2 * kThreads / kWarpSize;
  static constexpr uint32_t kValueBits = ~uint32_t{kLeaders - 1};
  static_assert(kLeaders == kWarpSize);

  struct alignas(16) Window {
    uint32_t low_rank;  // In about one row in 10,000 is this leader wanted.
    uint32_t high_rank;
    float stretch;  // The width over the distance between those two. The best leaders may be outliers.
  };

  __device__ static Window window_for(int samples, int32_t columns, int32_t wanted) {
    const float kept = __fdividef(static_cast<float>(wanted), static_cast<float>(columns));
    const float unwanted = __powf(fmaxf(1 - kept, 0.25F), static_cast<float>(samples));
    const float expected = kLeaders * (1 - unwanted);
    const float variance = fmaxf(expected * unwanted, 1);
    return {
        clamp_to<uint32_t>(static_cast<uint32_t>(expected + 3.6F * variance * rsqrtf(variance) + 1), 9, kLeaders - 1),
        max(static_cast<uint32_t>(0.4F * expected), 1U), 1.26F + __fdividef(6.3F, fmaxf(expected, 2.5F))};
  }

  // What does not compete becomes NaN.
  __device__ static float value_of(uint32_t key) {
    return __uint_as_float(key ^ (~(static_cast<int32_t>(key) >> 31) | INT32_MIN));
  }

  Window window_;
  uint32_t keys_[kLeaders];
  float ranked_[kLeaders];
};

}  // namespace sparsemla::gpu::selection
