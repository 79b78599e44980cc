// Checked arguments of scoring and selection.
#pragma once

#include <cstdint>

#include "backends/problems/norm_rope.h"
#include "core/batch_view.h"
#include "core/views.h"
#include "formats/cache_view.h"
#include "masks/tree.h"

namespace sparsemla {

struct QuantizeQueriesProblem {
  AnyRows q;        // [rows, heads, width]; 16-byte aligned with a norm or a rotation.
  AnyRows weights;  // [rows, heads]
  int32_t rows = 0;
  int32_t heads = 0;
  int32_t width = 0;
  ScaleRule scale_rule = ScaleRule::kPow2;
  bool hadamard = false;
  Cube<uint8_t> out_q;
  Matrix<float> out_weights;
  float weight_scale = 1.0F;
  BatchView batch;  // Only if the rotation takes its positions from it.
  NormRopeView norm_rope;
};

struct ScoringView {
  Cube<const uint8_t> q;        // The bytes of [rows, heads, width] in the keys' type; every head is 16-byte aligned.
  Matrix<const float> weights;  // Left out, they are ones.
  int32_t rows = 0;
  int32_t heads = 0;
  CacheView cache;
  BatchView batch;
  Divisor kpool;
  bool causal = true;
  RowBounds bounds;
  const int32_t* parents = nullptr;
  masks::TreeView tree;  // Only with `causal` and without pools.

  // Whether the request has entries past its page table that `ends` do not cut off. All of its scores are then NaN.
  SPARSEMLA_PORTABLE bool overruns(const Request& request) const {
    return bounds.ends == nullptr && kpool.quotient(request.length()) > cache.capacity();
  }

  // These two are for a column within `candidates`.
  SPARSEMLA_PORTABLE bool on_own_branch(const Token& token, int32_t column) const {
    return !tree.given() || tree.shows(token.row(), token.position(), column);
  }

  SPARSEMLA_PORTABLE bool is_candidate(const Token& token, int32_t column) const {
    return cache.logical_entry(token.request.index, column).valid() && on_own_branch(token, column);
  }

  // The columns that a row scores, holes and other branches included. It lies within the capacity, and begin <= end.
  SPARSEMLA_PORTABLE Range candidates(const Token& token) const {
    if (token.is_padding()) return {};
    const int32_t entries = kpool.quotient(causal ? token.visible() : token.request.length());
    return bounds.of(token.row(), min_of(entries, cache.capacity()));
  }
};

struct BlocksView {
  Cube<const int32_t> ids;  // [rows, groups, count]. The inner stride is 0 if the groups share a list.
  int32_t count = 0;
  Divisor size;

  SPARSEMLA_PORTABLE bool given() const { return ids.data != nullptr; }
};

// What the tuned GPU kernels do not take. It stands apart from ScoringView, which is among their parameters.
struct ScoringOptions {
  bool relu = true;
  bool has_group_axis = false;
  int32_t groups = 1;
  BlocksView within;

  bool given() const { return !relu || has_group_axis || within.given(); }
  Range heads_of(int32_t group, int32_t heads) const { return {heads / groups * group, heads / groups * (group + 1)}; }
};

struct IndexScoresProblem {
  ScoringView scoring;
  Matrix<float> out;  // [rows, capacity] of the first group
  int64_t out_group_stride = 0;
  ScoringOptions options;

  float* scores_of(int32_t row, int32_t group) const { return out.row(row) + group * out_group_stride; }
};

// The results of one row and group.
struct SelectionRow {
  int32_t* indices;
  int32_t* length;
  float* scores;  // Optional.
};

struct SelectionView {
  Matrix<int32_t> indices;
  int32_t columns = 0;
  int32_t* lengths = nullptr;
  Matrix<float> scores;  // Optional [rows, k]
  // With an axis for groups, the members above are the first group's.
  int64_t indices_group_stride = 0;
  int64_t lengths_row_stride = 1;
  int64_t scores_group_stride = 0;

  SPARSEMLA_PORTABLE SelectionRow of(int32_t row, int32_t group = 0) const {
    return {indices.row(row) + group * indices_group_stride, lengths + row * lengths_row_stride + group,
            scores.data != nullptr ? scores.row(row) + group * scores_group_stride : nullptr};
  }
};

// One selection from a row's scores: of entries if `block` is 1, and otherwise of blocks.
struct Choice {
  int32_t k = 0;
  int32_t block = 1;
  int32_t first = 0;  // Together at most k.
  int32_t last = 0;
  SelectionView out;
};

struct SelectProblem {
  ScoringView scoring;
  int32_t k = 0;
  bool expand = false;  // Never set when kpool is 1, and neither is the tail.
  bool always_select_tail = false;
  // With `to_slots`, an index that has no slot in `slots_in` becomes -1 where it stands, and `lengths` counts it.
  bool to_slots = false;
  CacheView slots_in;
  SelectionView out;
  ScoringOptions options;
  int32_t block = 1;
  int32_t first = 0;
  int32_t last = 0;
  Choice entries;  // Optional, and only beside blocks.

  Choice choice() const { return {k, block, first, last, out}; }
  bool wants_entries_too() const { return entries.out.lengths != nullptr; }
};

struct MergeTopKProblem {
  Cube<const float> scores;  // [parts, rows, candidates]
  Cube<const int32_t> indices;
  int32_t parts = 0;
  int32_t rows = 0;
  int32_t candidates = 0;
  int32_t k = 0;
  SelectionView out;
};

struct ExpandPoolsProblem {
  Matrix<const int32_t> pool_ids;
  int32_t rows = 0;
  int32_t pools = 0;
  BatchView batch;
  int32_t kpool = 1;
  bool always_select_tail = false;
  bool packed = false;
  Matrix<int32_t> out;

  SPARSEMLA_PORTABLE int32_t columns() const { return pools * kpool + (always_select_tail ? kpool - 1 : 0); }
};

}  // namespace sparsemla
