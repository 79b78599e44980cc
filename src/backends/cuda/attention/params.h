// What the attention kernels of one launch are given.
#pragma once

#include <cfloat>
#include <cstdint>

#include "backends/cuda/attention/scheduler/work_partition.h"
#include "backends/cuda/attention/sharing/params.h"
#include "backends/problems/attention.h"
#include "core/divisor.h"

namespace sparsemla::gpu::attention {

inline constexpr float kLog2E = 1.4426950408889634F;

// One Q row's online softmax, in base 2: the exponentials of its logits sum to `row_sum * 2^row_max`. row_max is only
// near the largest logit.
struct alignas(16) SoftmaxState {
  float row_max = 0.0F;
  float row_sum = 0.0F;
  float max_logit = 0.0F;  // The largest logit, if it was asked for.
};

// The result of one KV split has a Q row for each head of each token of a group. If its row_sum is 0, it holds zeros.
struct Partials {
  float* values = nullptr;  // [partials, partial_q_rows, value width], normalised.
  SoftmaxState* states = nullptr;
  int32_t partial_q_rows = 0;

  SPARSEMLA_PORTABLE int64_t q_row(int32_t partial, int32_t q_row_in_partial) const {
    return int64_t{partial} * partial_q_rows + q_row_in_partial;
  }
};

// See two_level_acc.cuh. A CTA's first kAccThreads threads have its accumulators, and up to kOuterRowSums row sums
// each.
inline constexpr int kFlushKeys = 65536;
inline constexpr int kAccThreads = 256;
inline constexpr int kOuterRowSums = 4;

struct Params {
  AttentionProblem problem;
  float base_2_scale = clamp_to(problem.scale * kLog2E, -FLT_MAX, FLT_MAX);
  WorkPartition partition;
  Partials partials;
  float* outer_acc = nullptr;
  int32_t outer_acc_floats = 0;  // For each CTA; none unless an item can have more than kFlushKeys keys.
  Divisor heads;
  Divisor group_ctas;
  int32_t warm_up_ctas = 0;  // None, one or a cluster of two. They come first in the grid.
  int32_t key_stages = 0;
  uint32_t half_stages = 0;  // 2 * key_stages, or one fewer.
  bool paired = false;       // The two splits of a row are combined within a cluster.
  bool plainly_sparse = false;
  const SharingGroup* sharing_groups = nullptr;  // If the lists are unions, for the wide kernel.
  bool two_term_queries = false;                 // fp16 queries meet bf16 keys as the sum of two bf16 terms.
  bool rows_aligned = false;
  bool has_one_dense_bias = false;  // Then consecutive keys have consecutive biases.
  bool reads_keys_once = false;     // Then they are loaded with L2's evict-first policy.

  // For prefetches. A wrong guess costs only time.
  bool guesses_first_loads = false;
  float requests_per_row = 0.0F;
  int32_t usual_split_keys = 0;
  int32_t usual_split_pages = 0;
};

}  // namespace sparsemla::gpu::attention
