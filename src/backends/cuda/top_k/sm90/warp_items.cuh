// The items that one warp searches: whole groups of a row in global memory, either consecutive or listed.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/registers.cuh"
#include "backends/cuda/top_k/items.cuh"

namespace sparsemla::gpu::top_k::sm90 {

// A lane's part of what a warp reads with eight coalesced loads. Quad q of lane l begins at item 4 (32 q + l).
struct Batch {
  static constexpr int kQuads = 8;
  static constexpr int kItems = kQuads * kWarpSize * kQuadItems;
  static constexpr int kGroups = kItems / kGroupColumns;

  float4 quads[kQuads];

  // Registers have no addresses, so this is a binary search among the quads from kFirst on.
  template <int kFirst = 0, int kCount = kQuads>
  __device__ __forceinline__ float4 pick(int index) const {
    if constexpr (kCount == 1) {
      return quads[kFirst];
    } else {
      return index < kFirst + kCount / 2 ? pick<kFirst, kCount / 2>(index)
                                         : pick<kFirst + kCount / 2, kCount / 2>(index);
    }
  }
};

// What is not eligible is -inf or NaN, also in the first and the last group.
struct WarpItems {
  const float* row;
  const int32_t* list;  // In shared memory, ascending, with room for whole batches.
  bool listed;
  int32_t first_group;
  int32_t groups;
  int lane;

  __device__ __forceinline__ static WarpItems of(const Row<float>& row, const int32_t* list, int lane) {
    return {row.data, list, false, row.groups().begin, row.groups().size(), lane};
  }

  __device__ __forceinline__ int32_t size() const { return groups * kGroupColumns; }

  __device__ __forceinline__ int32_t column(uint32_t item) const {
    return group(item / kGroupColumns) * kGroupColumns + item % kGroupColumns;
  }

  __device__ __forceinline__ float4 sample(uint32_t fraction) const {
    return *reinterpret_cast<const float4*>(row + group(__umulhi(fraction, groups)) * kGroupColumns);
  }

  // One warp has too few loads in flight to wait for memory rather than for L2.
  __device__ __forceinline__ void prefetch() const {
    constexpr int kPieceGroups = 64;
    if (listed) {
#pragma unroll 4
      for (int32_t number = lane; number < groups; number += kWarpSize)
        ptx::prefetch_l2(row + group(number) * kGroupColumns);
      return;
    }
#pragma unroll 1
    for (int32_t number = lane * kPieceGroups; number < groups; number += kWarpSize * kPieceGroups) {
      ptx::prefetch_l2_bulk(row + group(number) * kGroupColumns,
                            min(groups - number, kPieceGroups) * kGroupColumns * sizeof(float));
    }
  }

  // Calls `visit(first item, Batch)` in order. The last batch is filled up with -inf.
  //
  // A warp that waits for one load waits for all that it has started. So it copies a whole batch out of the registers
  // that were loaded, and only then starts the next.
  template <class Visit>
  __device__ __forceinline__ void for_each_batch(const Visit& visit) const {
    Batch next{};
#pragma unroll 1
    for (int32_t first = -Batch::kGroups; first < groups; first += Batch::kGroups) {
      const Batch batch = next;
      if (first + Batch::kGroups < groups) load(first + Batch::kGroups, next);
      if (first >= 0) visit(first * kGroupColumns, batch);
    }
  }

 private:
  static constexpr int kGroupLanes = kGroupColumns / kQuadItems;
  static constexpr int kQuadGroups = kWarpSize / kGroupLanes;

  __device__ __forceinline__ int32_t group(int32_t number) const {
    return listed ? list[number] : first_group + number;
  }

  __device__ __forceinline__ void load(int32_t first, Batch& batch) const {
    if (first + Batch::kGroups > groups) [[unlikely]] {
      uint32_t bits = __float_as_uint(-kInfinity);
      ptx::make_opaque(bits);  // Keeps this a branch.
      const float none = __uint_as_float(bits);
      for (float4& quad : batch.quads) quad = {none, none, none, none};
    }
    const int32_t number = first + lane / kGroupLanes;
    const auto* own = reinterpret_cast<const float4*>(row) + lane % kGroupLanes;
    const auto load_all = [&](const auto& offset_of) {
#pragma unroll
      for (int quad = 0; quad < Batch::kQuads; ++quad)
        ptx::load_if(quad * kQuadGroups < groups - number, own + offset_of(quad), batch.quads[quad]);
    };
    if (!listed) {
      own += (first_group + number) * kGroupLanes;
      return load_all([](int quad) { return quad * kWarpSize; });
    }
    uint32_t own_groups[Batch::kQuads];
#pragma unroll
    for (int quad = 0; quad < Batch::kQuads; ++quad) own_groups[quad] = list[number + quad * kQuadGroups];
    load_all([&](int quad) { return uint64_t{own_groups[quad]} * kGroupLanes; });
  }
};

}  // namespace sparsemla::gpu::top_k::sm90
