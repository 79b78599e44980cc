// The attention kernel's instructions on any GPU from Ampere on.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/general/storage.cuh"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace sparsemla::gpu::sm80 {

struct AttentionArch {
  static constexpr int kTileKeys = 32;
  static constexpr int kSharedBytes = 99 * 1024;
  static constexpr int kWidenedShift = 8;  // Widened values are 2^8 too small: the two formats' exponent biases differ.
  static constexpr bool kBulkCopies = false;
  static constexpr bool kStartsEarly = false;
  static constexpr bool kClusters = false;
  static constexpr bool kAsyncProducts = false;
  static constexpr int kSpareRegisters = 0;
  static constexpr int kLinesAtOnce = 1;

  static constexpr int most_lines(bool quantized) { return quantized ? 32 : 16; }
  __host__ __device__ static constexpr int resident_blocks(int lines) { return lines == 16 ? 2 : 1; }
  static constexpr gpu::attention::Pace key_pace(int /*lines*/) { return {1, 1}; }
  static constexpr gpu::attention::Pace value_pace(int /*lines*/) { return {1, 2}; }
  static constexpr float tile_microseconds(int lines) { return lines == 32 ? 1.3F : 1.4F; }

  template <gpu::attention::Role kRole, class Config>
  __device__ __forceinline__ static void take_registers() {}

  __device__ __forceinline__ static void widen(uint32_t bytes, uint32_t& first, uint32_t& second) {
    first = widen_pair<0x9180>(bytes);
    second = widen_pair<0xB3A2>(bytes);
  }

  __device__ __forceinline__ static void widen_interleaved(uint32_t bytes, uint32_t /*earlier*/, uint32_t& first,
                                                           uint32_t& second) {
    first = widen_pair<0xA280>(bytes);
    second = widen_pair<0xB391>(bytes);
  }

  template <int kLines>
  struct Columns {
    uint32_t blocks[kLines / 8][4];
  };

  template <int kLines>
  __device__ __forceinline__ static Columns<kLines> columns_at(gpu::SharedAddress operands, int offset) {
    const int line = gpu::lane_index() % 8;
    const int piece = (offset % 128 / 16 + gpu::lane_index() / 8) ^ line;
    const gpu::SharedAddress lane_row = operands + offset / 128 * 128 + line * 128 + piece * 16;
    Columns<kLines> columns;
#pragma unroll
    for (int block = 0; block < kLines / 8; ++block)
      ptx::ldmatrix_x4(columns.blocks[block], lane_row + block * 8 * 128);
    return columns;
  }

  __device__ __forceinline__ static void begin_products() {}
  __device__ __forceinline__ static void end_products() {}

  template <DType kType, int kSums>
  __device__ __forceinline__ static void add_products(float (&sums)[kSums], const gpu::attention::Fragments& rows,
                                                      const Columns<2 * kSums>& columns, bool overwrite = false) {
#pragma unroll
    for (float& sum : sums) sum = overwrite ? 0.0F : sum;
#pragma unroll
    for (int block = 0; block < kSums / 4; ++block) {
      ptx::mma_m16n8k16<kType>(sums + 4 * block, rows.blocks[0], columns.blocks[block][0], columns.blocks[block][1]);
      ptx::mma_m16n8k16<kType>(sums + 4 * block, rows.blocks[1], columns.blocks[block][2], columns.blocks[block][3]);
    }
  }

  template <int kSums>
  __device__ __forceinline__ static void finish_products(float (&/*sums*/)[kSums]) {}

  template <int kLines>
  __device__ __forceinline__ static void store_line_set(gpu::attention::Operand<kLines>& operand, int first_line,
                                                        int lane, const uint32_t (&pairs)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      (&operand.piece(first_line + (lane / 4 & 6), 2 * i + lane / 4 % 2).x)[lane % 4] = ptx::movmatrix_trans(pairs[i]);
  }

  __device__ __forceinline__ static void publish_operands() {}

 private:
  // The selector extends two bytes by their signs; the shift then lines their fields up with f16's.
  template <int kSelector>
  __device__ __forceinline__ static uint32_t widen_pair(uint32_t bytes) {
    const uint32_t extended = ptx::prmt<kSelector>(bytes);
    const uint32_t pair = (extended << 7) & 0xBF80BF80;
    // Only NaN, which is all ones, carries into the top bit of the exponent.
    return pair | ((pair + 0x00800080) & 0x40004000);
  }
};

}  // namespace sparsemla::gpu::sm80
