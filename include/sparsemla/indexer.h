#pragma once

#include <cstddef>

#include "sparsemla/batch.h"
#include "sparsemla/cache.h"
#include "sparsemla/masks.h"

namespace sparsemla {

struct QuantizeIndexQueriesArgs {
  Tensor q;        // f32, bf16 or fp16 [T, heads, width]; 16-byte aligned with `norm` or `rotation`.
  Tensor weights;  // f32, bf16 or fp16 [T, heads]
  ScaleRule scale_rule = ScaleRule::kPow2;
  bool hadamard = false;
  Tensor out_q;        // e4m3 [T, heads, width]
  Tensor out_weights;  // f32 [T, heads]
  Batch batch;         // Needed for a rotation without positions.
  Norm norm;           // Optional.
  Rotation rotation;   // Optional.
  float weight_scale = 1.0F;
};
Status quantize_index_queries(const QuantizeIndexQueriesArgs& args, const Execution& execution = {});

// What index_scores and select score.
struct IndexQuery {
  Tensor q;          // e4m3 [T, heads, width], 16-byte aligned
  Tensor weights;    // f32 [T, heads]
  PagedCache cache;  // index_fp8, with a page table
  Batch batch;
  int kpool = 1;
  bool causal = true;
  Tensor starts;  // Optional int32 [T]
  Tensor ends;    // Optional int32 [T]
  Mask mask;      // Optional: a tree, which keeps each draft from the other branches.
};

struct IndexScoresArgs {
  IndexQuery query;
  Tensor out;  // f32 [T, capacity]
};
Status index_scores(const IndexScoresArgs& args, const Execution& execution = {});
Status workspace_size(const IndexScoresArgs& args, Backend backend, size_t& bytes);

struct Selection {
  Tensor indices;  // int32 [T, columns]
  Tensor lengths;  // int32 [T]
  Tensor scores;   // Optional f32 [T, k]
};

struct SelectArgs {
  IndexQuery query;
  int k = 0;
  bool expand = true;
  bool always_select_tail = false;
  PagedCache slots_in;  // Optional: give slots of this cache in place of logical indices.
  Selection out;        // k columns; k * kpool when pools are expanded, and kpool - 1 more with the tail.
};
Status select(const SelectArgs& args, const Execution& execution = {});
Status workspace_size(const SelectArgs& args, Backend backend, size_t& bytes);

struct MergeTopKArgs {
  Tensor scores;   // f32 [parts, T, n]
  Tensor indices;  // int32 [parts, T, n]
  int k = 0;
  Selection out;  // k columns
};
Status merge_top_k(const MergeTopKArgs& args, const Execution& execution = {});
Status workspace_size(const MergeTopKArgs& args, Backend backend, size_t& bytes);

}  // namespace sparsemla
