// Biases and partial tiles, applied to base-2 logits in the registers that the product left them in.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/storage.cuh"
#include "backends/cuda/common/attention/totals.cuh"

namespace sparsemla::gpu::attention {

// What one of a thread's logits belongs to: a key of the tile and a line of the group.
struct LogitPlace {
  int key;
  int line;
};

// Registers cannot be indexed at run time, so they rotate past one copy of the look-up.
template <int kCount, class Header, class PlaceOf>
__device__ __forceinline__ void add_bias(float (&logits)[kCount], const Params& params, const WorkItem& item,
                                         const Header& header, const PlaceOf& place_of) {
#pragma unroll 1
  for (int i = 0; i < kCount; ++i) {
    const LogitPlace place = place_of(i);
    const int member = params.heads.quotient(place.line);
    float logit = logits[0];
    if (member < item.tokens && ((header.seen_by[place.key] >> member) & 1) != 0) {
      const float bias = params.problem.mask.bias(item.first_row + member, header.first_position + member,
                                                  params.heads.remainder(place.line), header.indices[place.key]);
      logit = bias == -kInfinity ? bias : fmaf(bias, kLog2E, logit);
    }
#pragma unroll
    for (int j = 1; j < kCount; ++j) logits[j - 1] = logits[j];
    logits[kCount - 1] = logit;
  }
}

// A tile that every token sees whole costs two tests.
template <int kCount, class Header, class PlaceOf>
__device__ __forceinline__ void apply_mask(float (&logits)[kCount], const Params& params, const WorkItem& item,
                                           const Header& header, uint32_t flags, const PlaceOf& place_of) {
  if ((flags & Header::kBiased) != 0) add_bias(logits, params, item, header, place_of);
  if ((flags & Header::kSomeKeyHidden) == 0) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const LogitPlace place = place_of(i);
    const int member = min(params.heads.quotient(place.line), kMaxGroupTokens);
    if (((header.seen_by[place.key] >> member) & 1) == 0) logits[i] = -kInfinity;
  }
}

}  // namespace sparsemla::gpu::attention
