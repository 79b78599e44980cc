// The followers add the second half of each tile's values, with the leaders' weights.
#pragma once

#include <cstdint>

#include "backends/cuda/sm90/attention/wide/output_half.cuh"

namespace sparsemla::sm90::wide {

template <class Config>
class Follower {
  static constexpr int kSteps = Config::kTileKeys / 16;

 public:
  __device__ __forceinline__ Follower(const Params& params, WideStorage<Config>& shared, const Seat& seat)
      : params_(params), shared_(shared), seat_(seat) {}

  __device__ __forceinline__ void run() {
    const WorkPartition& partition = params_.partition;
    for (WorkItem item = partition.first_item(seat_.team); item; item = partition.next_item(seat_.team, item)) {
      OutputHalf<Config> output(1);
      while (await_step() == kAddTile) add_tile(output);
      output.store(params_, item, seat_, take_factors());
    }
  }

 private:
  __device__ __forceinline__ uint32_t await_step() {
    while (true) {
      shared_.handovers[seat_.warp].await_filled(handover_);
      const uint32_t step = __shfl_sync(kAllLanes, shared_.steps[seat_.warp], 0);
      if (step != kSkipTile) return step;
      take_factors();
      free_keys();
    }
  }

  __device__ __forceinline__ void add_tile(OutputHalf<Config>& output) {
    uint32_t weights[kSteps][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 words = shared_.weights[seat_.warp][step][seat_.lane];
      memcpy(weights[step], &words, sizeof(words));
    }
    output.rescale(take_factors());
    const SharedAddress tile = shared_address(shared_.key_stage(params_, key_position_.stage));
#pragma unroll
    for (int step = 0; step < kSteps; ++step) output.add(weights[step], tile, step);
    output.finish_adding();
    free_keys();
  }

  // The last thing read of a handover.
  __device__ __forceinline__ float2 take_factors() {
    const float2 factors = shared_.factors[seat_.warp][seat_.row()];
    shared_.handovers[seat_.warp].freed[0].arrive();
    handover_.advance(1);
    return factors;
  }

  __device__ __forceinline__ void free_keys() {
    shared_.key_ring.freed[key_position_.stage].arrive();
    key_position_.advance(params_.key_stages);
  }

  const Params& params_;
  WideStorage<Config>& shared_;
  const Seat seat_;
  RingPosition key_position_;
  RingPosition handover_;
};

}  // namespace sparsemla::sm90::wide
