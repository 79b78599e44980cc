// The followers add the second half of each tile's values, with the leaders' probs.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/wide/output_half.cuh"
#include "backends/cuda/attention/wide/queries.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace sparsemla::gpu::sm90::wide {

template <class Config>
class PvConsumer {
  using Output = PvMma<Config, 1>;
  static constexpr int kSteps = Config::kTileKeys / 16;

 public:
  __device__ __forceinline__ PvConsumer(const Params& params, const KeyRuns& runs, Storage<Config>& shared,
                                        const ThreadCoord& coord)
      : params_(params), runs_(runs), shared_(shared), coord_(coord) {}

  __device__ __forceinline__ void run() {
    const WorkPartition& partition = params_.partition;
    for (WorkItem item = partition.first_item(coord_.cta_group); item;
         item = partition.next_item(coord_.cta_group, item)) {
      if (const WorkItem next = partition.next_item(coord_.cta_group, item))
        prefetch_queries<Config>(params_, next, coord_);
      Output output;
      for (uint32_t step = await_step(); step != kStoreResult; step = await_step()) {
        step == kSkipTile ? skip_tile() : add_tile(output, step == kAddTileOnSignal);
        stage_ ^= 1;
      }
      if (output.two_level.was_used()) output.add_outer_acc(params_);
      output.store(params_, item, thread_coord<Config>(params_), take_factors());
    }
  }

 private:
  __device__ __forceinline__ uint32_t await_step() const {
    shared_.handovers[coord_.warp].consumer_wait(handover_);
    return __shfl_sync(kAllLanes, shared_.steps[coord_.warp], 0);
  }

  __device__ __forceinline__ void skip_tile() {
    take_factors();
    free_keys(kMiddle);
    free_keys(kBack);
  }

  __device__ __forceinline__ void add_tile(Output& output, bool on_signal) {
    uint32_t probs[kSteps][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 words = shared_.probs[coord_.warp][step][coord_.lane];
      memcpy(probs[step], &words, sizeof(words));
    }
    const float2 factors = take_factors();
    if (__any_sync(kAllLanes, factors.x != 1.0F || factors.y != 1.0F || output.two_level.is_due()))
      output.rescale(params_, factors);
    output.two_level.count_tile();
    if (on_signal) PvStart::sync();
    ptx::wgmma_fence();
#pragma unroll
    for (int block = 0; block < Output::kBlocks; ++block) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) output.add(probs[step], shared_.key_stage(stage_), step, block);
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<1>();
    free_keys(kMiddle);
    output.wait_mmas();
    free_keys(kBack);
  }

  // The last thing read of a handover.
  __device__ __forceinline__ float2 take_factors() {
    const float2 factors = shared_.factors[coord_.warp][coord_.row()];
    shared_.handovers[coord_.warp].empty[0].arrive();
    handover_.advance(1);
    return factors;
  }

  __device__ __forceinline__ void free_keys(Slice slice) { shared_.free_keys(slice, stage_, runs_, coord_); }

  const Params& params_;
  const KeyRuns& runs_;
  Storage<Config>& shared_;
  const ThreadCoord coord_;
  uint32_t stage_ = 0;
  PipelineState handover_;
};

}  // namespace sparsemla::gpu::sm90::wide
