// How one attention call is run: its launches, their parameters and the workspace. dispatch.cc makes the choices.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/kernels.h"

namespace sparsemla::gpu::attention {

// One launch of an attention kernel for every `launch_rows` rows.
struct Pass {
  Variant variant;
  bool two_term_queries = false;
  int half_stages = 0;
  int shared_bytes = 0;
  int group_ctas = 0;
  int cta_groups = 0;  // The most that run at once.
  int group_tokens = 1;
  int splits = 1;
  int split_tiles = 1;
  int item_tiles = 0;            // What starting and finishing a work item costs, in tiles.
  int32_t outer_acc_floats = 0;  // For each CTA.
  bool packs_keys = false;
  bool paired = false;
  float microseconds = kInfinity;  // By the cost model, which covers only the passes that it chose.

  void set_cta_group(int q_rows, int sm_count) {
    group_ctas = ceil_div(q_rows, variant.q_rows);
    cta_groups = max_of(sm_count * variant.ctas_per_sm / group_ctas, 1);
  }
};

// Byte offsets into the workspace.
struct WorkspaceMap {
  size_t states = 0;  // The values come first.
  size_t planned_rows = 0;
  size_t planned_cta_groups = 0;
  size_t packed_indices = 0;
  size_t packed_lengths = 0;
  size_t outer_acc = 0;
  size_t bytes = 0;
};

struct Schedule {
  Range rows;
  // With two passes, the main and the extra keys each have one.
  Pass passes[2];
  int pass_count = 1;
  bool balanced = false;
  int usual_splits = 1;
  int32_t row_partials = 0;
  int32_t packed_columns = 0;
  int32_t launch_rows = 0;  // Fewer than all if the workspace would pass its limit.
  WorkspaceMap workspace;
};

// Whether the rows share their keys, which then come from L2. Without a batch, their number decides.
inline bool is_prefill(const AttentionProblem& problem) {
  constexpr int32_t kMostDecodeRows = 512;
  return problem.rows > (problem.batch.given() ? int64_t{kMaxGroupTokens} * problem.batch.requests : kMostDecodeRows);
}

// Of one Q row of a partial.
inline size_t partial_value_bytes(const AttentionProblem& problem) {
  return problem.head_shape().value_width * sizeof(float);
}

// What one pass computes of `problem`.
AttentionProblem problem_of_pass(const AttentionProblem& problem, int pass_count, int pass);

// All that does not depend on the partition or the workspace.
Params params_for(const AttentionProblem& problem, const Pass& pass);

// Fills in `launch_rows` and `workspace`.
void size_workspace(const AttentionProblem& problem, Schedule& schedule);
Status run(const AttentionProblem& problem, const Schedule& schedule, const Launch& launch);

size_t workspace_size(const AttentionProblem& problem, const LowLatencyPlan& plan);
Status run(const AttentionProblem& problem, const LowLatencyPlan& plan, const LayoutKernels& kernels,
           const Launch& launch);

}  // namespace sparsemla::gpu::attention
