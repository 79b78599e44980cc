// The shape and shared memory of the low-latency kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/epilogue.cuh"
#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/attention/tile.cuh"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace sparsemla::gpu::attention::low_latency {

// Here ThreadCoord::warp numbers all warps of the CTA, and ThreadCoord::role is 0.
inline constexpr int kWarps = 16;
inline constexpr int kThreads = kWarps * kWarpSize;
using WarpsBarrier = NamedBarrier<1, kThreads>;

// At the start, the first warps load the keys, and the others stage the queries.
inline constexpr int kProducerWarps = kWarps / 2;
inline constexpr int kProducerKeys = kTileKeys / kProducerWarps;  // For each warp and tile.

// Four warps share the channels of each key in QK.
inline constexpr int kQuarters = 4;

template <class Shape>
struct Storage {
  using Row = typename Shape::Row;
  using QRows = Operand<Shape::kQRows>;

  QRows queries[Row::kChunks];
  QRows second_query_terms[1];  // Only FP8 formats take fp16 queries here, and have one 16-bit chunk at most.
  QRows probs[Row::kGroups + int{Shape::kPlainValues}];  // One for each scale group, and then one for 16-bit values.
  float quarter_logits[kQuarters][Shape::kQRows][kTileKeys + 4];  // The padding spreads the stores over the banks.

  alignas(8) float logit_factors[Shape::kQRows];
  // For FP8 values and then for 16-bit ones: the accumulators' factors before a tile is added, and in the end.
  alignas(8) float acc_factors[Shape::kProbTypes][Shape::kQRows];
  OutputRow output_rows[Shape::kProbTypes][Shape::kQRows];

  Mbarrier full[kMostTiles];
  uint8_t seen[kMostTiles][kProducerWarps];  // A bit for each key.
  bool overruns;                             // Then the row's logits become NaN.

  __device__ __forceinline__ QRows* second_terms() { return second_query_terms; }

  // Behind this struct come the split's rows.
  __device__ __forceinline__ std::byte* stage(int tile) {
    return reinterpret_cast<std::byte*>(this + 1) + tile * Shape::kStageBytes;
  }
};

// The grid's axes are the KV splits, the blocks of heads and the rows.
__device__ __forceinline__ int32_t own_split() { return static_cast<int32_t>(blockIdx.x); }
__device__ __forceinline__ int32_t own_row(const Params& params) {
  return params.partition.rows.begin + static_cast<int32_t>(blockIdx.z);
}

// A B operand: 32 values of each of 8 Q rows.
struct FragmentB {
  uint32_t blocks[4];
};

template <int kQRows>
__device__ __forceinline__ FragmentB load_fragment_b(Operand<kQRows>& operand, int q_row_block, int half, int lane) {
  FragmentB b;
  ptx::ldmatrix_x4(b.blocks, shared_address(&operand.piece(lane % 8, 4 * half + lane / 8)) + q_row_block * 8 * 128);
  return b;
}

template <DType kType>
__device__ __forceinline__ void mma_32_deep(float* acc, const FragmentA& a, const FragmentB& b) {
  ptx::mma_m16n8k16<kType>(acc, a.blocks[0], b.blocks[0], b.blocks[1]);
  ptx::mma_m16n8k16<kType>(acc, a.blocks[1], b.blocks[2], b.blocks[3]);
}

}  // namespace sparsemla::gpu::attention::low_latency
