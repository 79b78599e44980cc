// Stores a work item's result: to the output, or as a partial for the combine kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/softmax_state.cuh"
#include "backends/cuda/attention/tile.cuh"
#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/ptx/pairs.cuh"

namespace sparsemla::gpu::attention {

__device__ __forceinline__ bool is_stored(const Params& params, const WorkItem& item, int32_t q_row) {
  return q_row < item.tokens * params.problem.heads && !item.is_warm_up();
}

// Where a Q row of a work item goes: to its partial, in f32, or else to the output. Null if it is not stored.
__device__ __forceinline__ std::byte* output_channels(const Params& params, const WorkItem& item, int32_t q_row) {
  if (!is_stored(params, item, q_row)) return nullptr;
  if (item.partial != kNoPartial) {
    return reinterpret_cast<std::byte*>(params.partials.values +
                                        params.partials.q_row(item.partial, q_row) * kMlaHead.value_width);
  }
  return reinterpret_cast<std::byte*>(
      params.problem.out.row(item.first_row + params.heads.quotient(q_row), params.heads.remainder(q_row)));
}

// The sink of a split row is applied by the combine kernel.
__device__ __forceinline__ float output_sink(const Params& params, const WorkItem& item, int32_t q_row) {
  return item.partial != kNoPartial ? -kInfinity : head_sink(params.problem, params.heads.remainder(q_row));
}

__device__ __forceinline__ void store_softmax_state(const Params& params, const WorkItem& item, int32_t q_row,
                                                    const SoftmaxState& state) {
  if (!is_stored(params, item, q_row)) return;
  if (item.partial != kNoPartial) {
    params.partials.states[params.partials.q_row(item.partial, q_row)] = state;
  } else {
    store_lse(params.problem, item.first_row + params.heads.quotient(q_row), params.heads.remainder(q_row), state);
  }
}

// Where a row's two splits are the CTAs of a cluster: sends a Q row's state to the peer's `received`, and returns that
// of both splits together.
__device__ __forceinline__ SoftmaxState combine_with_peer(const Cluster& pair, Mailbox& mailbox, SoftmaxState& received,
                                                          const SoftmaxState& own) {
  mailbox.send(pair, pair.rank ^ 1, &received, own);
  mailbox.await_expected();
  const SoftmaxState other = received;
  const float row_max = fmaxf(own.row_max, other.row_max);
  // No product is fused with this sum, so both CTAs get the same bits.
  const auto row_sum_of = [&](const SoftmaxState& state) {
    return rescale_row_sum(state.row_sum, state.row_max - row_max);
  };
  return {row_max, row_sum_of(own) + row_sum_of(other), fmaxf(own.max_logit, other.max_logit)};
}

// Where a Q row's accumulators go, and what they are multiplied by on the way.
struct alignas(16) OutputRow {
  std::byte* channels;  // Null if the row is not stored.
  float factor;
};

// In O^T a thread holds channels r and r + 8. This turns them into the adjacent pair that starts at `traded_channel`.
__device__ __forceinline__ float2 trade_with_next_row(const ThreadCoord& coord, float upper, float lower) {
  const bool odd = coord.row() % 2 != 0;
  const float traded = __shfl_xor_sync(kAllLanes, odd ? upper : lower, 4);
  return odd ? float2{traded, lower} : float2{upper, traded};
}

__device__ __forceinline__ int traded_channel(const ThreadCoord& coord) { return coord.row() + coord.row() % 2 * 7; }

// `offset` is a constant number of channels, which then costs no instruction.
template <DType kType>
__device__ __forceinline__ void store_pair(const OutputRow& q_row, int channel, int offset, float2 pair) {
  constexpr int kBytes = kType == DType::kFloat32 ? 4 : 2;
  std::byte* to = q_row.channels + channel * kBytes + offset * kBytes;
  if (q_row.channels == nullptr) return;
  __builtin_assume(__isGlobal(to));
  if constexpr (kType == DType::kFloat32) {
    *reinterpret_cast<float2*>(to) = pair;
  } else {
    *reinterpret_cast<uint32_t*>(to) = ptx::pack_pair<kType>(pair.x, pair.y);
  }
}

}  // namespace sparsemla::gpu::attention
