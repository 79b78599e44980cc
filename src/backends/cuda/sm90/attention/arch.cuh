// The attention kernel's instructions on Hopper.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/row_copies.cuh"
#include "backends/cuda/common/attention/storage.cuh"
#include "backends/cuda/sm90/ptx/bulk_copy.cuh"
#include "backends/cuda/sm90/ptx/wgmma_16bit.cuh"

namespace sparsemla::sm90 {

struct AttentionArch {
  static constexpr int kTileKeys = 64;
  static constexpr int kSharedBytes = 227 * 1024;
  static constexpr int kWidenedShift = 0;
  static constexpr bool kBulkCopies = true;
  static constexpr bool kStartsEarly = true;
  static constexpr int kSpareRegisters = 56;

  // Two tiles of 16-bit rows leave no room for 64 lines.
  static constexpr int most_lines(bool quantized) { return quantized ? 64 : 32; }
  __host__ __device__ static constexpr int resident_blocks(int /*lines*/) { return 1; }
  // Each batch of products costs a fence and a wait, and its rows' registers.
  static constexpr int batch_steps(int lines) { return lines == 64 ? 1 : 2; }
  static constexpr int steps_ahead(int lines) { return lines == 64 ? 1 : lines == 32 ? 4 : 8; }
  static constexpr float tile_microseconds(int lines) { return lines == 64 ? 2.2F : lines == 32 ? 1.75F : 1.4F; }

  template <gpu::attention::Role kRole>
  __device__ __forceinline__ static void take_registers() {
    kRole == gpu::attention::Role::kSquad ? grow_registers<224>() : shrink_registers<56>();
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
    return advance_descriptor(swizzled_descriptor(operands), offset);
  }

  __device__ __forceinline__ static void begin_products() { fence_products(); }

  // Starts sums += rows x columns.
  template <DType kType, int kSums>
  __device__ __forceinline__ static void add_products(float (&sums)[kSums], const gpu::attention::Fragments& rows,
                                                      uint64_t columns, bool overwrite = false) {
    wgmma_from_registers<kType>(sums, rows.blocks[0], columns, overwrite);
    wgmma_from_registers<kType>(sums, rows.blocks[1], advance_descriptor(columns, 32), false);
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

  // Writes two 8 x 8 blocks, transposed, to neighbouring pieces of 8 lines.
  template <int kLines>
  __device__ __forceinline__ static void store_transposed(gpu::attention::Operand<kLines>& operand, int first_line,
                                                          int first_piece, int lane, uint32_t first, uint32_t second) {
    const gpu::SharedAddress row =
        gpu::shared_address(&operand.piece(lane % 8, first_piece + lane / 8 % 2)) + first_line * 128;
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row), "r"(first), "r"(second)
                 : "memory");
  }

  // Comes between writing an operand and the barrier that hands it over.
  __device__ __forceinline__ static void publish_operands() { fence_async_proxy(); }
};

}  // namespace sparsemla::sm90
