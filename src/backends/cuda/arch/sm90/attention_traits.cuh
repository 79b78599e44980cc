// The attention kernel's instructions on Hopper.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/producer/row_copies.cuh"
#include "backends/cuda/attention/general/storage.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace sparsemla::sm90 {

struct AttentionArch {
  using Pace = gpu::attention::Pace;
  using Role = gpu::attention::Role;

  static constexpr int kTileKeys = 64;
  static constexpr int kSharedBytes = 227 * 1024;
  static constexpr int kWidenedShift = 0;
  static constexpr bool kBulkCopies = true;
  static constexpr bool kStartsEarly = true;
  static constexpr bool kClusters = true;
  static constexpr bool kAsyncProducts = true;
  static constexpr int kSpareRegisters = 64;
  static constexpr int kLinesAtOnce = 2;  // Of the queries that a warp converts.

  // Two tiles of 16-bit rows leave no room for 64 lines.
  static constexpr int most_lines(bool quantized) { return quantized ? 64 : 32; }
  __host__ __device__ static constexpr int resident_blocks(int /*lines*/) { return 1; }
  // Each batch of products costs a fence and a wait, and its rows' registers.
  static constexpr Pace key_pace(int lines) { return lines == 64 ? Pace{1, 2} : Pace{2, 8}; }
  static constexpr Pace value_pace(int lines) { return lines == 64 ? Pace{1, 2} : Pace{2, 4}; }
  static constexpr float tile_microseconds(int lines) { return lines == 64 ? 2.05F : lines == 32 ? 1.55F : 1.35F; }

  // Every thread starts with 128. With 64 lines the scorers need 104 to widen a step during the products of the last.
  template <Role kRole, class Config>
  __device__ __forceinline__ static void take_registers() {
    constexpr int kLoader = Config::kLines < 64 ? 64 : 56;
    constexpr int kAdder = Config::kLines < 64 ? 144 : Config::kPlainValues ? 184 : 176;
    constexpr int kScorer = 4 * 128 - kLoader - 2 * kAdder;
    constexpr int kOwn = kRole == Role::kLoader ? kLoader : kRole == Role::kAdder ? kAdder : kScorer;
    if constexpr (kOwn < 128) {
      shrink_registers<kOwn>();
    } else {
      grow_registers<kOwn>();
    }
  }

  // For a whole warp. One lane starts all the copies, since copies from several compile to a loop that waits for each.
  template <class Row>
  __device__ __forceinline__ static void copy_rows(gpu::SharedAddress to, const gpu::attention::WarpRows& rows,
                                                   gpu::PhaseBarrier& filled, bool read_once) {
    constexpr int kAtOnce = 4;
    constexpr int kRows = gpu::attention::kWarpKeys;
    const uint64_t policy = l2_policy(!read_once);
    const std::byte* own = rows.values(gpu::lane_index());
    if (elect_lane()) expect_bytes(filled, Row::kCopiedBytes * kRows);
#pragma unroll
    for (int first = 0; first < kRows; first += kAtOnce) {
      const std::byte* from[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) from[i] = gpu::pointer_of_lane(own, first + i);
      if (elect_lane()) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          bulk_copy(to + (first + i) * Row::kStride, from[i], Row::kCopiedBytes, filled, policy);
      }
    }
  }

  // By any lanes, before they arrive on `filled`.
  __device__ __forceinline__ static void copy_bytes(gpu::SharedAddress to, const void* from, uint32_t bytes,
                                                    gpu::PhaseBarrier& filled) {
    expect_bytes(filled, bytes);
    bulk_copy(to, from, bytes, filled, l2_policy(true));
  }

  // Bytes 0 and 1, then bytes 2 and 3, as f16 pairs.
  __device__ __forceinline__ static void widen(uint32_t bytes, uint32_t& first, uint32_t& second) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(first), "=r"(second)
        : "r"(bytes));
  }

  // Bytes 0 and 2, then bytes 1 and 3. It names a value made `earlier` only so as to run after it: ptxas would move the
  // shuffle right behind the load of the bytes, and wait there.
  __device__ __forceinline__ static void widen_interleaved(uint32_t bytes, uint32_t earlier, uint32_t& first,
                                                           uint32_t& second) {
    asm("prmt.b32 %0, %0, %1, 0x3120;" : "+r"(bytes) : "r"(earlier));
    widen(bytes, first, second);
  }

  // The right side of a product: 32 values of each line, from `offset` bytes past `operands`.
  template <int kLines>
  __device__ __forceinline__ static uint64_t columns_at(gpu::SharedAddress operands, int offset) {
    return opaque_swizzled_descriptor(operands) + offset / 16;
  }

  __device__ __forceinline__ static void begin_products() { fence_products(); }

  // Starts sums += rows x columns.
  template <DType kType, int kSums>
  __device__ __forceinline__ static void add_products(float (&sums)[kSums], const gpu::attention::Fragments& rows,
                                                      uint64_t columns, bool overwrite = false) {
    wgmma_from_registers<kType>(sums, rows.blocks[0], columns, overwrite);
    wgmma_from_registers<kType>(sums, rows.blocks[1], columns + 32 / 16, false);
  }

  // Waits for the batch before this one, so that the registers of its rows can be reused.
  __device__ __forceinline__ static void end_products() {
    commit_products();
    wait_for_products<1>();
  }

  template <int kSums>
  __device__ __forceinline__ static void finish_products(float (&sums)[kSums]) {
    wait_for_products<0>();
    pin_registers(sums);
  }

  // Lane 4r + a holds keys r and r + 8 of every 16, for line `first_line` + 2a.
  template <int kLines>
  __device__ __forceinline__ static void store_line_set(gpu::attention::Operand<kLines>& operand, int first_line,
                                                        int lane, const uint32_t (&pairs)[4]) {
    const gpu::SharedAddress row =
        gpu::shared_address(&operand.piece(first_line + (lane & 6), lane / 8 * 2 + lane % 2));
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }

  // Comes between writing an operand and the barrier that hands it over.
  __device__ __forceinline__ static void publish_operands() { fence_async_proxy(); }
};

}  // namespace sparsemla::sm90
