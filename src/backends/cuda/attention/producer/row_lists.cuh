// The keys of one row of a plainly sparse problem. It answers as GroupKeys does, in far fewer instructions.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/producer/key_lookup.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/group_keys.h"

namespace sparsemla::gpu::attention {

class RowLists {
 public:
  RowLists() = default;

  // For a whole warp.
  __device__ __forceinline__ RowLists(const Params& params, int32_t row) {
    const AttentionProblem& problem = params.problem;
    const int32_t main_length = ptx::load_or(problem.keys.lengths != nullptr, problem.keys.lengths + row, INT32_MAX);
    const int32_t extra_length = ptx::load_or(problem.extra.lengths != nullptr, problem.extra.lengths + row, INT32_MAX);
    token_ = token_of_row(problem, row, guess_request(params, row));
    main_places_ = token_.is_padding() ? 0 : clamp_to(main_length, 0, problem.keys.columns);
    extra_places_ = token_.is_padding() ? 0 : clamp_to(extra_length, 0, problem.extra.columns);
  }

  __device__ __forceinline__ Token token(int32_t /*member*/) const { return token_; }
  __device__ __forceinline__ static uint32_t all_tokens() { return 1; }

  __device__ __forceinline__ int32_t tiles(int32_t tile_keys) const {
    return count_tiles({0, main_places_}, extra_places_, tile_keys);
  }

  __device__ __forceinline__ KeyTile tile(int32_t index, int32_t tile_keys) const {
    return find_tile({0, main_places_}, extra_places_, index, tile_keys);
  }

  __device__ __forceinline__ uint32_t seen_by(const AttentionProblem& problem, int32_t index) const {
    return problem.mask.shows_all() | (index < token_.visible());
  }

 private:
  Token token_;
  int32_t main_places_ = 0;
  int32_t extra_places_ = 0;
};

}  // namespace sparsemla::gpu::attention
