// What a generation must supply for attention: sizes, costs, and the instructions of the general kernel.
#pragma once

#include <concepts>
#include <cstdint>

#include "backends/cuda/attention/tile.cuh"

namespace sparsemla::gpu::attention {

template <class T>
concept AttentionTraits = requires(int q_rows, uint32_t word, float (&acc)[8], FragmentA a, SharedAddress address) {
  // A role has a warp for every 16 keys of a tile. A CTA may take kSharedBytes.
  requires T::kTileKeys == 32 || T::kTileKeys == 64;
  requires T::kSharedBytes >
  0;

  // Features. kTma brings the low-latency kernel, and needs copy_rows and copy_bytes. kWgmma brings the narrow and
  // the wide kernel, and needs narrow_tile_microseconds and kWideTileMicroseconds.
  bool{T::kTma};
  bool{T::kWgmma};
  bool{T::kPdl};
  bool{T::kClusters};

  // The widest general kernel for FP8 or 16-bit rows, and how many CTAs of a width share an SM.
  { T::most_q_rows(true) } -> std::same_as<int>;
  { T::ctas_per_sm(q_rows) } -> std::same_as<int>;

  // The time of a tile whose keys arrive in time. dispatch.cc chooses widths and splits by it.
  { T::tile_microseconds(q_rows) } -> std::same_as<float>;

  // Registers: those that the QK consumer can spare for an accumulator for each scale group, the Q rows that a warp
  // converts at once, and how far the operand loads run ahead of the MMAs. set_registers divides them among the roles.
  int{T::kSpareRegisters};
  int{T::kQRowsAtOnce};
  { T::qk_schedule(q_rows) } -> std::same_as<MmaSchedule>;
  { T::pv_schedule(q_rows) } -> std::same_as<MmaSchedule>;

  // Four e4m3 bytes to two f16 pairs, which may come out 2^kUpconvertShift too small. `upconvert` pairs bytes 0 and 1,
  // and `upconvert_interleaved` bytes 0 and 2.
  int{T::kUpconvertShift};
  T::upconvert(word, word, word);
  T::upconvert_interleaved(word, word, word, word);

  // acc[16 x q_rows] += A[16 x 32] B[32 x q_rows] for each warp. MMAs are issued between begin_batch and commit_batch.
  // After commit_batch, the batch before has released its A registers. After wait_mmas, `acc` may be read.
  T::begin_batch();
  T::template mma<DType::kFloat16>(acc, a, T::template operand_b<16>(address, 0));
  T::commit_batch();
  T::wait_mmas(acc);

  // Comes between a thread's writes of a B operand, as by store_q_row_set, and the barrier that hands it over.
  T::publish_operands();
};

}  // namespace sparsemla::gpu::attention
