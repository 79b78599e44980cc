// The short kernel's shape and shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/arch/sm90/attention_traits.cuh"
#include "backends/cuda/attention/general/storage.cuh"
#include "backends/cuda/attention/low_latency/plan.h"
#include "backends/cuda/ptx/mma.cuh"

namespace sparsemla::gpu::sm90::low_latency {

using namespace gpu;             // NOLINT(google-build-using-namespace)
using namespace gpu::attention;  // NOLINT(google-build-using-namespace)

// A seat's `warp` numbers them all, and its `role` is 0.
inline constexpr int kWarps = 16;
inline constexpr int kThreads = kWarps * kWarpSize;
using WarpsBarrier = NamedBarrier<1, kThreads>;

// At the start the first warps fetch the keys, and the others stage the queries.
inline constexpr int kProducerWarps = kWarps / 2;
inline constexpr int kProducerKeys = kTileKeys / kProducerWarps;  // By one warp, of each tile.

// The keys' channels are multiplied in this many shares, by different warps.
inline constexpr int kQuarters = 4;

struct Traits : AttentionTraits {
  static constexpr int kQRowsAtOnce = 1;  // The keys take longer to come than two trips.
};

template <class Shape>
struct Storage {
  using Row = typename Shape::Row;
  using QRows = Operand<Shape::kQRows>;

  QRows queries[Row::kChunks];
  QRows second_query_terms[1];
  QRows probs[Row::kGroups + int{Shape::kPlainValues}];  // Times each group's scale, and then for plain values.
  float quarter_logits[kQuarters][Shape::kQRows][kTileKeys + 4];  // The padding spreads the stores over the banks.

  alignas(8) float logit_factors[Shape::kQRows];
  alignas(8) float acc_factors[Shape::kQRows];  // What the accumulators must be multiplied by before a tile is added.
  OutputRow output_rows[Shape::kQRows];

  Mbarrier full[kMostTiles];
  uint8_t seen[kMostTiles][kProducerWarps];  // A bit for each key.
  bool overruns;                             // Then the row's logits become NaN.

  __device__ __forceinline__ QRows* second_terms() { return second_query_terms; }

  // Behind this struct come the split's rows.
  __device__ __forceinline__ std::byte* stage(int tile) {
    return reinterpret_cast<std::byte*>(this + 1) + tile * Shape::kStageBytes;
  }
};

// The grid's axes are the splits, the sets of Q rows and the rows.
__device__ __forceinline__ int32_t own_split() { return static_cast<int32_t>(blockIdx.x); }
__device__ __forceinline__ int32_t own_row() { return static_cast<int32_t>(blockIdx.z); }

// The right side of an MMA: 32 values of each of 8 Q rows.
struct FragmentB {
  uint32_t blocks[4];
};

template <int kQRows>
__device__ __forceinline__ FragmentB load_fragment_b(Operand<kQRows>& operand, int q_row_block, int half, int lane) {
  FragmentB columns;
  ptx::ldmatrix_x4(columns.blocks,
                   shared_address(&operand.piece(lane % 8, 4 * half + lane / 8)) + q_row_block * 8 * 128);
  return columns;
}

template <DType kType>
__device__ __forceinline__ void mma_32_deep(float* acc, const FragmentA& rows, const FragmentB& columns) {
  ptx::mma_m16n8k16<kType>(acc, rows.blocks[0], columns.blocks[0], columns.blocks[1]);
  ptx::mma_m16n8k16<kType>(acc, rows.blocks[1], columns.blocks[2], columns.blocks[3]);
}

}  // namespace sparsemla::gpu::sm90::low_latency
