// How one attention call is run, decided on the host from its shapes alone.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/variant.h"

namespace sparsemla::gpu::attention {

// One launch of the attention kernel for each wave of rows.
struct Pass {
  Variant variant;
  bool split_queries = false;
  int half_stages = 0;
  int shared_bytes = 0;
  int team_blocks = 0;
  int teams = 0;  // The most that run at once.
  int group_tokens = 1;
  int parts = 1;
  int least_part_tiles = 1;
  int item_tiles = 0;        // What starting and finishing an item costs.
  int32_t carry_floats = 0;  // For each block.
  bool packs_keys = false;
  bool paired = false;

  void set_team(int lines, int sm_count) {
    team_blocks = ceil_div(lines, variant.lines);
    teams = max_of(sm_count * variant.resident_blocks / team_blocks, 1);
  }
};

// Byte offsets into the workspace.
struct WorkspaceMap {
  size_t totals = 0;  // The values come first.
  size_t planned_rows = 0;
  size_t planned_teams = 0;
  size_t packed_indices = 0;
  size_t packed_lengths = 0;
  size_t carry = 0;
  size_t bytes = 0;
};

struct Schedule {
  // With two passes, the main and the extra keys each have one.
  Pass passes[2];
  int pass_count = 1;
  bool balanced = false;
  int usual_parts = 1;
  int32_t row_slots = 0;
  int32_t packed_columns = 0;
  int32_t wave_rows = 0;  // Rows go in waves where their scratch would pass the workspace's limit.
  WorkspaceMap workspace;
};

Schedule make_schedule(const AttentionProblem& problem, FindVariants find_variants, int sm_count);

// The part of `problem` that one pass computes.
AttentionProblem problem_of_pass(const AttentionProblem& problem, int pass_count, int pass);

}  // namespace sparsemla::gpu::attention
