// The attention of one part, tile by tile. All 16 warps share each step of a tile, so that each has few instructions
// and a scheduler always has four to choose from.
#pragma once

#include <cstddef>

#include "backends/cuda/attention/low_latency/channel_sums.cuh"
#include "backends/cuda/attention/low_latency/line_weigher.cuh"
#include "backends/cuda/attention/low_latency/quarter_scorer.cuh"

namespace sparsemla::gpu::sm90::short_parts {

template <class Shape>
class TileSteps {
 public:
  // Once the queries are staged.
  __device__ __forceinline__ TileSteps(const Params& params, ShortStorage<Shape>& shared, const Seat& seat)
      : params_(params),
        shared_(shared),
        seat_(seat),
        scorer_(shared, seat),
        weigher_(shared, seat),
        sums_(shared, seat) {}

  // The first `keys` rows of `stage` are a whole tile or half of one. `mask` is given a lane's two logits of its warp's
  // line.
  template <class Mask>
  __device__ __forceinline__ void add_tile(const std::byte* stage, int keys, const Mask& mask) {
    if (scorer_.first_key() < keys) scorer_.score(stage, params_.split_queries);
    WarpsBarrier::sync();
    if (has_line()) weigher_.weigh(stage, keys, mask);
    WarpsBarrier::sync();
    sums_.add(stage, keys);
  }

  // Fills the item's slot.
  __device__ __forceinline__ void store(const WorkItem& item) const {
    if (has_line()) {
      const int32_t line = seat_.first_line + seat_.warp;
      const SoftmaxTotals totals = weigher_.finish();
      if (seat_.lane == 0) {
        shared_.destinations[seat_.warp] = {line_channels(params_, item, line),
                                            output_factor(line_sink(params_, item, line), totals)};
        store_line_totals(params_, item, line, totals);
      }
    }
    WarpsBarrier::sync();
    sums_.store();
  }

 private:
  __device__ __forceinline__ bool has_line() const { return Shape::kLines == kWarps || seat_.warp < Shape::kLines; }

  const Params& params_;
  ShortStorage<Shape>& shared_;
  const Seat& seat_;
  const QuarterScorer<Shape> scorer_;
  LineWeigher<Shape> weigher_;
  ChannelSums<Shape> sums_;
};

}  // namespace sparsemla::gpu::sm90::short_parts
