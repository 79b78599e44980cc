// What the attention kernels of one launch are given.
#pragma once

#include <cfloat>
#include <cstdint>

#include "backends/problems/attention.h"
#include "backends/cuda/attention/scheduler/work_partition.h"
#include "core/divisor.h"

namespace sparsemla::gpu::attention {

inline constexpr float kLog2E = 1.4426950408889634F;

// A head's softmax so far, in base 2: the weights sum to `mass * 2^reference`.
struct alignas(16) SoftmaxTotals {
  float reference = 0.0F;
  float mass = 0.0F;
  float peak = 0.0F;  // The largest logit, if it was asked for.
};

// A slot has a line for each head of each token of a group. One with no mass holds zeros.
struct Partials {
  float* values = nullptr;  // [slots, slot_lines, 512], normalised.
  SoftmaxTotals* totals = nullptr;
  int32_t slot_lines = 0;

  SPARSEMLA_PORTABLE int64_t line(int32_t slot, int32_t line_in_slot) const {
    return int64_t{slot} * slot_lines + line_in_slot;
  }
};

// See carry.cuh. A block's first kCarryThreads threads have its sums, and up to kCarriedMasses masses each.
inline constexpr int kRunKeys = 65536;
inline constexpr int kCarryThreads = 256;
inline constexpr int kCarriedMasses = 4;

struct Params {
  AttentionProblem problem;
  float base_2_scale = clamp_to(problem.scale * kLog2E, -FLT_MAX, FLT_MAX);
  WorkPartition partition;
  Partials partials;
  float* carry = nullptr;
  int32_t carry_floats = 0;  // For each block; none unless an item can have more than kRunKeys keys.
  Divisor heads;
  Divisor team_blocks;
  int32_t rehearsing_blocks = 0;  // None, one or a pair. They come before the teams.
  int32_t key_stages = 0;
  uint32_t half_stages = 0;  // Twice as many, or one fewer than that.
  bool paired = false;       // The two parts of a row are merged within a cluster.
  bool plainly_sparse = false;
  bool split_queries = false;  // fp16 queries meet bf16 keys as the sum of two bf16 terms.
  bool rows_aligned = false;
  bool reads_keys_once = false;  // Then they are the first to leave L2.

  // For guesses that only speed loads up.
  bool guesses_first_loads = false;
  float requests_per_row = 0.0F;
  int32_t usual_part_keys = 0;
  int32_t usual_part_pages = 0;
};

}  // namespace sparsemla::gpu::attention
