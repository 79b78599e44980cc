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

struct AttentionTraits {
  using MmaSchedule = gpu::attention::MmaSchedule;
  using Role = gpu::attention::Role;

  static constexpr int kTileKeys = 64;
  static constexpr int kSharedBytes = 227 * 1024;
  static constexpr int kUpconvertShift = 0;
  static constexpr bool kTma = true;
  static constexpr bool kPdl = true;
  static constexpr bool kClusters = true;
  static constexpr bool kWgmma = true;
  static constexpr int kSpareRegisters = 64;
  static constexpr int kQRowsAtOnce = 2;  // Of the queries that a warp converts.

  // Two tiles of 16-bit rows leave no room for 64 Q rows.
  static constexpr int most_q_rows(bool quantized) { return quantized ? 64 : 32; }
  __host__ __device__ static constexpr int ctas_per_sm(int /*q_rows*/) { return 1; }
  // Each batch of MMAs costs a fence and a wait, and its rows' registers.
  static constexpr MmaSchedule qk_schedule(int q_rows) { return q_rows == 64 ? MmaSchedule{1, 2} : MmaSchedule{2, 8}; }
  static constexpr MmaSchedule pv_schedule(int q_rows) { return q_rows == 64 ? MmaSchedule{1, 2} : MmaSchedule{2, 4}; }
  static constexpr float tile_microseconds(int q_rows) { return q_rows == 64 ? 2.05F : q_rows == 32 ? 1.55F : 1.35F; }

  // Every thread starts with 128. With 64 Q rows the QK consumers need 104 to upconvert a step during the MMAs of the
  // last.
  template <Role kRole, class Config>
  __device__ __forceinline__ static void set_registers() {
    constexpr int kProducer = Config::kQRows < 64 ? 64 : 56;
    constexpr int kPvConsumer = Config::kQRows < 64 ? 144 : Config::kPlainValues ? 184 : 176;
    constexpr int kQkConsumer = 4 * 128 - kProducer - 2 * kPvConsumer;
    constexpr int kOwn = kRole == Role::kProducer ? kProducer : kRole == Role::kPvConsumer ? kPvConsumer : kQkConsumer;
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
  __device__ __forceinline__ static void upconvert(uint32_t bytes, uint32_t& first, uint32_t& second) {
    ptx::e4m3x4_to_f16x2(bytes, first, second);
  }

  // Bytes 0 and 2, then bytes 1 and 3. It names a value made `earlier` only so as to run after it: ptxas would move the
  // shuffle right behind the load of the bytes, and wait there.
  __device__ __forceinline__ static void upconvert_interleaved(uint32_t bytes, uint32_t earlier, uint32_t& first,
                                                               uint32_t& second) {
    upconvert(ptx::prmt<0x3120>(bytes, earlier), first, second);
  }

  // The right side of an MMA: 32 values of each Q row, from `offset` bytes past `operands`.
  template <int kQRows>
  __device__ __forceinline__ static uint64_t operand_b(gpu::SharedAddress operands, int offset) {
    return ptx::opaque_swizzled_descriptor(operands) + offset / 16;
  }

  __device__ __forceinline__ static void begin_batch() { ptx::wgmma_fence(); }

  // Starts accumulators += rows x columns.
  template <DType kType, int kAccs>
  __device__ __forceinline__ static void mma(float (&acc)[kAccs], const gpu::attention::FragmentA& rows,
                                             uint64_t columns, bool overwrite = false) {
    ptx::wgmma_rs<kType>(acc, rows.blocks[0], columns, overwrite);
    ptx::wgmma_rs<kType>(acc, rows.blocks[1], columns + 32 / 16, false);
  }

  // Waits for the batch before this one, so that the registers of its rows can be reused.
  __device__ __forceinline__ static void commit_batch() {
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
  }

  template <int kAccs>
  __device__ __forceinline__ static void wait_mmas(float (&acc)[kAccs]) {
    ptx::wgmma_wait<0>();
    ptx::pin_registers(acc);
  }

  // Lane 4r + a holds keys r and r + 8 of every 16, for Q row `first_q_row` + 2a.
  template <int kQRows>
  __device__ __forceinline__ static void store_q_row_set(gpu::attention::Operand<kQRows>& operand, int first_q_row,
                                                         int lane, const uint32_t (&pairs)[4]) {
    const gpu::SharedAddress row =
        gpu::shared_address(&operand.piece(first_q_row + (lane & 6), lane / 8 * 2 + lane % 2));
    ptx::stmatrix_x4_trans(row, pairs);
  }

  // Comes between writing an operand and the barrier that hands it over.
  __device__ __forceinline__ static void publish_operands() { ptx::fence_proxy_async(); }
};

}  // namespace sparsemla::gpu::sm90
