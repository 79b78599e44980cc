// The general score kernel takes every format of index keys and every option, on mma.sync.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/job.h"
#include "backends/cuda/primitives/token_tiles.h"

namespace sparsemla::gpu::index_scores::general {

// A launch has a *list* of scores for each group of each of its rows.
struct Lists {
  Range rows;
  Divisor groups;

  SPARSEMLA_PORTABLE int32_t count() const { return rows.size() * groups.value(); }
  SPARSEMLA_PORTABLE int32_t row(int32_t list) const { return rows.begin + groups.quotient(list); }
  SPARSEMLA_PORTABLE int32_t group(int32_t list) const { return groups.remainder(list); }
  SPARSEMLA_PORTABLE int32_t of(int32_t row, int32_t group) const {
    return (row - rows.begin) * groups.value() + group;
  }
};

// The blocks of `within` that hold candidates, for each list: ascending and without repeats.
struct SortedBlocks {
  Matrix<int32_t> ids;
  int32_t* counts = nullptr;  // Null without `within`.
  Matrix<uint32_t> marks;     // Scratch, with a bit for each block of the page table.
  Divisor size;
};

// A list has a column for each entry, or with `within` for each entry of its blocks.
class Columns {
 public:
  SPARSEMLA_PORTABLE Columns(const SortedBlocks& blocks, int32_t list) : size_(blocks.size) {
    if (blocks.counts == nullptr) return;
    ids_ = blocks.ids.row(list);
    count_ = blocks.counts[list];
  }

  SPARSEMLA_PORTABLE int32_t entry(int32_t column) const {
    return count_ < 0 ? column : ids_[size_.quotient(column)] * size_.value() + size_.remainder(column);
  }

  // Those that hold any of `entries`.
  SPARSEMLA_PORTABLE Range of(Range entries) const {
    return count_ < 0 ? entries : Range{first_from(entries.begin), first_from(entries.end)};
  }

 private:
  SPARSEMLA_PORTABLE int32_t first_from(int32_t entry) const {
    const int32_t block = size_.quotient(entry);
    int32_t low = 0;
    for (int32_t high = count_; low < high;) {
      const int32_t middle = low + (high - low) / 2;
      if (ids_[middle] < block) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low * size_.value() + (low < count_ && ids_[low] == block ? size_.remainder(entry) : 0);
  }

  const int32_t* ids_ = nullptr;
  int32_t count_ = -1;
  Divisor size_;
};

// An MMA has 8 columns of queries, a Q tile. A *unit* is the Q tiles whose products add up to one accumulator. With few
// heads in a group it has 8 lists, and a tile for each head. With more it has one list, and 8 of its heads in each
// tile.
inline constexpr int kTileColumns = 8;
inline constexpr int kMaxQTiles = 16;
inline constexpr int kMaxFewHeads = 4;

struct Params {
  ScoreJob job;              // Its target has a row of maxima for each list, and need not have scores.
  int64_t group_stride = 0;  // Between the scores of a row's groups.
  SortedBlocks within;
  bool relu = true;
  bool scatters = false;  // Only candidates are stored, at their entries. Otherwise whole runs of columns are.

  Divisor groups;
  int32_t group_heads = 0;
  Divisor tile_tokens;
  Divisor cta_groups;  // Of each token.
  Divisor tile_ctas;   // Among which its groups are divided.

  SPARSEMLA_PORTABLE bool has_few_heads() const { return group_heads <= kMaxFewHeads; }
  SPARSEMLA_PORTABLE int32_t unit_lists() const { return has_few_heads() ? kTileColumns : 1; }
  SPARSEMLA_PORTABLE int32_t unit_tiles() const {
    return has_few_heads() ? group_heads : ceil_div(group_heads, kTileColumns);
  }
};

// Chooses what a CTA takes, for launches of up to `rows` rows. The caller sets the target and `within`.
Params plan_scores(const ScoringView& scoring, const ScoringOptions& options, int32_t rows);

Status score(const Params& params, const Launch& launch);
Status sort_blocks(const ScoringView& scoring, const BlocksView& within, const Lists& lists, const SortedBlocks& sorted,
                   const Launch& launch);
Status hide_all(const IndexScoresProblem& problem, const Launch& launch);

}  // namespace sparsemla::gpu::index_scores::general
