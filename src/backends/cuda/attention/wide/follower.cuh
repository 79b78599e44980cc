// The followers add the second half of each tile's values, with the leaders' weights.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/wide/output_half.cuh"
#include "backends/cuda/attention/wide/queries.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace sparsemla::gpu::sm90::wide {

template <class Config>
class Follower {
  using Output = OutputHalf<Config, 1>;
  static constexpr int kSteps = Config::kTileKeys / 16;

 public:
  __device__ __forceinline__ Follower(const Params& params, const KeyRuns& runs, WideStorage<Config>& shared,
                                      const Seat& seat)
      : params_(params), runs_(runs), shared_(shared), seat_(seat) {}

  __device__ __forceinline__ void run() {
    const WorkPartition& partition = params_.partition;
    for (WorkItem item = partition.first_item(seat_.team); item; item = partition.next_item(seat_.team, item)) {
      if (const WorkItem next = partition.next_item(seat_.team, item)) prefetch_queries<Config>(params_, next, seat_);
      Output output;
      for (uint32_t step = await_step(); step != kStoreResult; step = await_step()) {
        step == kSkipTile ? skip_tile() : add_tile(output, step == kAddTileOnCue);
        stage_ ^= 1;
      }
      if (output.carry.was_used()) output.add_carry(params_);
      output.store(params_, item, take_seat<Config>(params_), take_factors());
    }
  }

 private:
  __device__ __forceinline__ uint32_t await_step() const {
    shared_.handovers[seat_.warp].consumer_wait(handover_);
    return __shfl_sync(kAllLanes, shared_.steps[seat_.warp], 0);
  }

  __device__ __forceinline__ void skip_tile() {
    take_factors();
    free_keys(kMiddle);
    free_keys(kBack);
  }

  __device__ __forceinline__ void add_tile(Output& output, bool on_cue) {
    uint32_t weights[kSteps][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 words = shared_.weights[seat_.warp][step][seat_.lane];
      memcpy(weights[step], &words, sizeof(words));
    }
    const float2 factors = take_factors();
    if (__any_sync(kAllLanes, factors.x != 1.0F || factors.y != 1.0F || output.carry.is_due()))
      output.rescale(params_, factors);
    output.carry.count_tile();
    if (on_cue) Cue::sync();
    ptx::wgmma_fence();
#pragma unroll
    for (int block = 0; block < Output::kBlocks; ++block) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) output.add(weights[step], shared_.key_stage(stage_), step, block);
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<1>();
    free_keys(kMiddle);
    output.finish_adding();
    free_keys(kBack);
  }

  // The last thing read of a handover.
  __device__ __forceinline__ float2 take_factors() {
    const float2 factors = shared_.factors[seat_.warp][seat_.row()];
    shared_.handovers[seat_.warp].empty[0].arrive();
    handover_.advance(1);
    return factors;
  }

  __device__ __forceinline__ void free_keys(Part part) { shared_.free_keys(part, stage_, runs_, seat_); }

  const Params& params_;
  const KeyRuns& runs_;
  WideStorage<Config>& shared_;
  const Seat seat_;
  uint32_t stage_ = 0;
  PipelineState handover_;
};

}  // namespace sparsemla::gpu::sm90::wide
