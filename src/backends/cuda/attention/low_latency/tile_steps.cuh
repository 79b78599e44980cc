// The attention of one split, tile by tile. All 16 warps share each step of a tile, so that each has few instructions
// and a scheduler always has four to choose from.
#pragma once

#include <cstddef>

#include "backends/cuda/attention/low_latency/channel_sums.cuh"
#include "backends/cuda/attention/low_latency/line_weigher.cuh"
#include "backends/cuda/attention/low_latency/quarter_scorer.cuh"

namespace sparsemla::gpu::sm90::low_latency {

template <class Shape>
class Mainloop {
 public:
  // Once the queries are staged.
  __device__ __forceinline__ Mainloop(const Params& params, Storage<Shape>& shared, const ThreadCoord& coord)
      : params_(params),
        shared_(shared),
        coord_(coord),
        qk_(shared, coord),
        softmax_(shared, coord),
        pv_(shared, coord) {}

  // The first `keys` rows of `stage` are a whole tile or half of one. `mask` is given a lane's two logits of its warp's
  // Q row.
  template <class Mask>
  __device__ __forceinline__ void add_tile(const std::byte* stage, int keys, const Mask& mask) {
    if (qk_.first_key() < keys) qk_.score(stage, params_.two_term_queries);
    WarpsBarrier::sync();
    if (has_q_row()) softmax_.compute_probs(stage, keys, mask);
    WarpsBarrier::sync();
    pv_.add(stage, keys);
  }

  // Fills the item's partial.
  __device__ __forceinline__ void store(const WorkItem& item) const {
    if (has_q_row()) {
      const int32_t q_row = coord_.first_q_row + coord_.warp;
      const SoftmaxState state = softmax_.finish();
      if (coord_.lane == 0) {
        shared_.output_rows[coord_.warp] = {output_channels(params_, item, q_row),
                                            output_factor(output_sink(params_, item, q_row), state)};
        store_softmax_state(params_, item, q_row, state);
      }
    }
    WarpsBarrier::sync();
    pv_.store();
  }

 private:
  __device__ __forceinline__ bool has_q_row() const { return Shape::kQRows == kWarps || coord_.warp < Shape::kQRows; }

  const Params& params_;
  Storage<Shape>& shared_;
  const ThreadCoord& coord_;
  const QkMma<Shape> qk_;
  Softmax<Shape> softmax_;
  PvMma<Shape> pv_;
};

}  // namespace sparsemla::gpu::sm90::low_latency
