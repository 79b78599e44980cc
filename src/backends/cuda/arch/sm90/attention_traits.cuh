// The attention kernel's instructions on Hopper.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/storage.cuh"
#include "backends/cuda/attention/producer/row_copies.cuh"
#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/ptx/pairs.cuh"
#include "backends/cuda/ptx/registers.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace sparsemla::gpu::sm90 {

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
      ptx::setmaxnreg_dec<kOwn>();
    } else {
      ptx::setmaxnreg_inc<kOwn>();
    }
  }

  // For a whole warp. One lane starts all the copies, since copies from several compile to a loop that waits for each.
  template <class Row>
  __device__ __forceinline__ static void copy_rows(gpu::SharedAddress to, const gpu::attention::WarpRows& rows,
                                                   gpu::Mbarrier& full, bool read_once) {
    constexpr int kAtOnce = 4;
    constexpr int kRows = gpu::attention::kWarpKeys;
    const uint64_t policy = ptx::l2_policy(!read_once);
    const std::byte* own = rows.values(gpu::lane_index());
    if (ptx::elect_one()) full.expect_tx(Row::kCopiedBytes * kRows);
#pragma unroll
    for (int first = 0; first < kRows; first += kAtOnce) {
      const std::byte* from[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) from[i] = gpu::pointer_of_lane(own, first + i);
      if (ptx::elect_one()) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          ptx::tma_load_1d(to + (first + i) * Row::kStride, from[i], Row::kCopiedBytes, full, policy);
      }
    }
  }

  // By any lanes, before they arrive on `full`.
  __device__ __forceinline__ static void copy_bytes(gpu::SharedAddress to, const void* from, uint32_t bytes,
                                                    gpu::Mbarrier& full) {
    full.expect_tx(bytes);
    ptx::tma_load_1d(to, from, bytes, full, ptx::l2_policy(true));
  }

  // Bytes 0 and 1, then bytes 2 and 3, as f16 pairs.
  __device__ __forceinline__ static void widen(uint32_t bytes, uint32_t& first, uint32_t& second) {
    ptx::e4m3x4_to_f16x2(bytes, first, second);
  }

  // Bytes 0 and 2, then bytes 1 and 3. It names a value made `earlier` only so as to run after it: ptxas would move the
  // shuffle right behind the load of the bytes, and wait there.
  __device__ __forceinline__ static void widen_interleaved(uint32_t bytes, uint32_t earlier, uint32_t& first,
                                                           uint32_t& second) {
    widen(ptx::prmt<0x3120>(bytes, earlier), first, second);
  }

  // The right side of a product: 32 values of each line, from `offset` bytes past `operands`.
  template <int kLines>
  __device__ __forceinline__ static uint64_t columns_at(gpu::SharedAddress operands, int offset) {
    return ptx::opaque_swizzled_descriptor(operands) + offset / 16;
  }

  __device__ __forceinline__ static void begin_products() { ptx::wgmma_fence(); }

  // Starts sums += rows x columns.
  template <DType kType, int kSums>
  __device__ __forceinline__ static void add_products(float (&sums)[kSums], const gpu::attention::Fragments& rows,
                                                      uint64_t columns, bool overwrite = false) {
    ptx::wgmma_rs<kType>(sums, rows.blocks[0], columns, overwrite);
    ptx::wgmma_rs<kType>(sums, rows.blocks[1], columns + 32 / 16, false);
  }

  // Waits for the batch before this one, so that the registers of its rows can be reused.
  __device__ __forceinline__ static void end_products() {
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
  }

  template <int kSums>
  __device__ __forceinline__ static void finish_products(float (&sums)[kSums]) {
    ptx::wgmma_wait<0>();
    ptx::pin_registers(sums);
  }

  // Lane 4r + a holds keys r and r + 8 of every 16, for line `first_line` + 2a.
  template <int kLines>
  __device__ __forceinline__ static void store_line_set(gpu::attention::Operand<kLines>& operand, int first_line,
                                                        int lane, const uint32_t (&pairs)[4]) {
    const gpu::SharedAddress row =
        gpu::shared_address(&operand.piece(first_line + (lane & 6), lane / 8 * 2 + lane % 2));
    ptx::stmatrix_x4_trans(row, pairs);
  }

  // Comes between writing an operand and the barrier that hands it over.
  __device__ __forceinline__ static void publish_operands() { ptx::fence_proxy_async(); }
};

}  // namespace sparsemla::gpu::sm90
