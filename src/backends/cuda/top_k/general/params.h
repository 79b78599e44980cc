// One choice of the general select, from lists of scores: of entries, or of blocks. Both are called its items.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/general/params.h"

namespace sparsemla::gpu::top_k::general {

using index_scores::general::Columns;
using index_scores::general::Lists;
using index_scores::general::SortedBlocks;

// Each matrix has a row for each list.
struct Params {
  SelectProblem problem;
  Choice choice;
  Lists lists;
  Divisor tile_tokens;  // Of the score kernel.
  SortedBlocks within;
  Matrix<float> scores;       // Of the columns, unless `maxima` is enough.
  Matrix<float> maxima;       // Of each run of kScoreBlock columns, if the blocks consist of whole runs.
  Matrix<float> item_scores;  // `scores` again, or those of the blocks.
  int32_t items = 0;

  // Top-k chooses `inner_k` of the items between the first and the last ones.
  int32_t inner_k = 0;
  int32_t* inner_starts = nullptr;
  int32_t* inner_ends = nullptr;
  Matrix<int32_t> chosen;
};

// Before top-k: finds its bounds, and the blocks' scores.
Status prepare_items(const Params& params, const Launch& launch);

// After it: adds the first and the last items and those that top-k skips, and writes the selection.
Status write_selection(const Params& params, const Launch& launch);

}  // namespace sparsemla::gpu::top_k::general
