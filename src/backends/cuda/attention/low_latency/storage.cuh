// The short kernel's shape and shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/arch/sm90/attention_traits.cuh"
#include "backends/cuda/attention/general/storage.cuh"
#include "backends/cuda/attention/low_latency/plan.h"
#include "backends/cuda/ptx/mma.cuh"

namespace sparsemla::gpu::sm90::short_parts {

using namespace gpu;             // NOLINT(google-build-using-namespace)
using namespace gpu::attention;  // NOLINT(google-build-using-namespace)

// A seat's `warp` numbers them all, and its `squad` is 0.
inline constexpr int kWarps = 16;
inline constexpr int kThreads = kWarps * kWarpSize;
using WarpsBarrier = NamedBarrier<1, kThreads>;

// At the start the first warps fetch the keys, and the others stage the queries.
inline constexpr int kFetchingWarps = kWarps / 2;
inline constexpr int kFetchedKeys = kTileKeys / kFetchingWarps;  // By one warp, of each tile.

// The keys' channels are multiplied in this many shares, by different warps.
inline constexpr int kQuarters = 4;

struct Arch : AttentionArch {
  static constexpr int kLinesAtOnce = 1;  // The keys take longer to come than two trips.
};

template <class Shape>
struct ShortStorage {
  using Row = typename Shape::Row;
  using Lines = Operand<Shape::kLines>;

  Lines queries[Row::kChunks];
  Lines second_query_terms[1];
  Lines weights[Row::kGroups + int{Shape::kPlainValues}];       // Times each group's scale, and then for plain values.
  float quarter_sums[kQuarters][Shape::kLines][kTileKeys + 4];  // The padding spreads the stores over the banks.

  alignas(8) float logit_factors[Shape::kLines];
  alignas(8) float sum_factors[Shape::kLines];  // What the sums must be multiplied by before a tile is added.
  Destination destinations[Shape::kLines];

  Mbarrier full[kMostTiles];
  uint8_t seen[kMostTiles][kFetchingWarps];  // A bit for each key.
  bool overruns;                             // Then the row's logits become NaN.

  __device__ __forceinline__ Lines* second_terms() { return second_query_terms; }

  // Behind this struct come the part's rows.
  __device__ __forceinline__ std::byte* stage(int tile) {
    return reinterpret_cast<std::byte*>(this + 1) + tile * Shape::kStageBytes;
  }
};

// The grid's axes are the parts, the sets of lines and the rows.
__device__ __forceinline__ int32_t own_part() { return static_cast<int32_t>(blockIdx.x); }
__device__ __forceinline__ int32_t own_row() { return static_cast<int32_t>(blockIdx.z); }

// The right side of a product: 32 values of each of 8 lines.
struct Columns {
  uint32_t blocks[4];
};

template <int kLines>
__device__ __forceinline__ Columns load_columns(Operand<kLines>& operand, int line_block, int half, int lane) {
  Columns columns;
  ptx::ldmatrix_x4(columns.blocks,
                   shared_address(&operand.piece(lane % 8, 4 * half + lane / 8)) + line_block * 8 * 128);
  return columns;
}

template <DType kType>
__device__ __forceinline__ void add_product(float* sums, const Fragments& rows, const Columns& columns) {
  ptx::mma_m16n8k16<kType>(sums, rows.blocks[0], columns.blocks[0], columns.blocks[1]);
  ptx::mma_m16n8k16<kType>(sums, rows.blocks[1], columns.blocks[2], columns.blocks[3]);
}

}  // namespace sparsemla::gpu::sm90::short_parts
