// Biases and masks, applied to base-2 logits in the MMA's accumulators.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/producer/key_lookup.cuh"
#include "backends/cuda/attention/softmax_state.cuh"
#include "backends/cuda/attention/tile.cuh"

namespace sparsemla::gpu::attention {

// What one of a thread's logits belongs to: a key of the tile and a Q row of the group.
struct LogitCoord {
  int key;
  int q_row;
};

// Replaces each logit by `update(i, logit)`. Registers cannot be indexed at run time, so the logits rotate past one
// copy of `update`.
template <int kCount, class Update>
__device__ __forceinline__ void update_each(float (&logits)[kCount], const Update& update) {
#pragma unroll 1
  for (int i = 0; i < kCount; ++i) {
    const float logit = update(i, logits[0]);
#pragma unroll
    for (int j = 1; j < kCount; ++j) logits[j - 1] = logits[j];
    logits[kCount - 1] = logit;
  }
}

template <int kCount, class Header, class CoordOf>
__device__ __forceinline__ void add_bias(float (&logits)[kCount], const Params& params, const WorkItem& item,
                                         const Header& header, const CoordOf& coord_of) {
  const masks::MaskView& mask = params.problem.mask;
  const Token first = token_of_row(params.problem, item.first_row, guess_request(params, item.first_row));
  update_each(logits, [&](int i, float logit) {
    const LogitCoord coord = coord_of(i);
    const int member = params.heads.quotient(coord.q_row);
    if (member >= item.tokens || ((header.seen_by[coord.key] >> member) & 1) == 0) return logit;
    const Token query{first.request, first.index + member};
    const float bias =
        mask.bias(mask.bias_place(query, header.indices[coord.key]), params.heads.remainder(coord.q_row));
    return bias == -kInfinity ? bias : saturating_fma(bias, kLog2E, logit);
  });
}

// A tile that every token sees whole costs two tests.
template <int kCount, class Header, class CoordOf>
__device__ __forceinline__ void apply_mask(float (&logits)[kCount], const Params& params, const WorkItem& item,
                                           const Header& header, uint32_t flags, const CoordOf& coord_of) {
  if ((flags & Header::kBiased) != 0) add_bias(logits, params, item, header, coord_of);
  if ((flags & Header::kSomeKeyHidden) == 0) return;
  const float hidden = (flags & Header::kOverruns) != 0 ? kNaN : -kInfinity;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const LogitCoord coord = coord_of(i);
    const int member = min(params.heads.quotient(coord.q_row), kMaxGroupTokens);
    if (((header.seen_by[coord.key] >> member) & 1) == 0) logits[i] = hidden;
  }
}

}  // namespace sparsemla::gpu::attention
