#pragma once

#include <cstddef>
#include <optional>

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

// Block i is the entries from i * size up to (i + 1) * size.
struct Blocks {
  Tensor ids;  // int32 [T, n], or [T, groups, n]; in any order. Those that name no block are skipped.
  int size = 1;

  bool given() const { return ids.given(); }
};

// What index_scores and select score.
struct IndexQuery {
  Tensor q;          // e4m3 [T, heads, width], or bf16 for a bf16 cache; 16-byte aligned.
  Tensor weights;    // Optional f32 [T, heads]; ones unless given.
  PagedCache cache;  // index_fp8, index_fp4, bf16 or fp8, with a page table
  Batch batch;
  int kpool = 1;
  bool causal = true;
  Tensor starts;  // Optional int32 [T]
  Tensor ends;    // Optional int32 [T]
  Mask mask;      // Optional: a tree, which keeps each draft from the other branches.
  bool relu = true;
  std::optional<int> groups;  // Equal runs of heads, each with its own scores. Results gain an axis after T.
  Blocks within;              // Optional: the only blocks whose entries are candidates.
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
  int block = 1;        // Above 1, `out` gets k blocks of so many entries, ranked by their best.
  int first = 0;        // So many of the first and last candidates are always among the k.
  int last = 0;
  // With blocks, `entries_out` gets this many best entries too. Only entries are expanded, or turned into slots.
  std::optional<int> entry_k;
  Selection entries_out;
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
