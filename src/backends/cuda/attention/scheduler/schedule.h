// How one attention call is run, decided on the host from its shapes alone.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/variant.h"

namespace sparsemla::gpu::attention {

// One launch of the attention kernel for each wave of rows.
struct Pass {
  Variant variant;
  bool two_term_queries = false;
  int half_stages = 0;
  int shared_bytes = 0;
  int group_ctas = 0;
  int cta_groups = 0;  // The most that run at once.
  int group_tokens = 1;
  int splits = 1;
  int least_split_tiles = 1;
  int item_tiles = 0;            // What starting and finishing an item costs.
  int32_t outer_acc_floats = 0;  // For each CTA.
  bool packs_keys = false;
  bool paired = false;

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
  // With two passes, the main and the extra keys each have one.
  Pass passes[2];
  int pass_count = 1;
  bool balanced = false;
  int usual_splits = 1;
  int32_t row_partials = 0;
  int32_t packed_columns = 0;
  int32_t launch_rows = 0;  // Rows go in waves where their scratch would pass the workspace's limit.
  WorkspaceMap workspace;
};

Schedule make_schedule(const AttentionProblem& problem, FindVariants find_variants, int sm_count);

// The split of `problem` that one pass computes.
AttentionProblem problem_of_pass(const AttentionProblem& problem, int pass_count, int pass);

}  // namespace sparsemla::gpu::attention
