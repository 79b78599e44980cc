// One small layer of a model, with valid arguments for every operation and nearly every option in use.
#pragma once

#include <vector>

#include "array.h"
#include "calls.h"
#include "sparsemla/sparsemla.h"

namespace sparsemla::test {

struct Layer {
  static constexpr int kRequests = 3;
  static constexpr int kRows = 9;  // The last one is padding.
  static constexpr int kHeads = 3;
  static constexpr int kPages = 12;
  static constexpr int kPageSize = 8;
  static constexpr int kTableWidth = 4;
  static constexpr int kCapacity = kTableWidth * kPageSize;
  static constexpr int kPool = 4;
  static constexpr int kChosen = 3;
  static constexpr int kExpanded = kChosen * kPool + kPool - 1;
  static constexpr int kVocabulary = 301;

  // Fills every slot of the caches.
  explicit Layer(uint64_t seed = 0);

  // Calls `visit(operation, arguments)` for each operation.
  template <class Visit>
  void for_each_call(const Visit& visit) const {
    visit(sparsemla::append, append());
    visit(sparsemla::append, append_to_slots());
    visit(sparsemla::append, append_prepared());
    visit(sparsemla::norm_rope, norm_rope());
    visit(sparsemla::copy_entries, copy_entries());
    visit(sparsemla::gather, gather());
    visit(sparsemla::append_pooled, append_pooled());
    visit(sparsemla::expand_pools, expand_pools());
    visit(sparsemla::quantize_index_queries, quantize());
    visit(sparsemla::index_scores, index_scores());
    visit(sparsemla::select, select());
    visit(sparsemla::merge_top_k, merge_top_k());
    visit(sparsemla::top_k, top_k());
    visit(sparsemla::attention, sparse_attention());
    visit(sparsemla::attention, masked_attention());
    visit(sparsemla::merge_attention, merge_attention());
    visit(sparsemla::sample, sample());
  }

  // The integer inputs, whose values no check on the host sees.
  std::vector<const Array*> device_values() const;

  Batch batch() const;
  PagedCache latent_cache() const;
  PagedCache index_cache() const;
  IndexQuery index_query() const;

  AppendArgs append() const;
  AppendArgs append_to_slots() const;
  AppendArgs append_prepared() const;
  NormRopeArgs norm_rope() const;
  CopyEntriesArgs copy_entries() const;
  GatherArgs gather() const;
  AppendPooledArgs append_pooled() const;
  ExpandPoolsArgs expand_pools() const;
  QuantizeIndexQueriesArgs quantize() const;
  IndexScoresArgs index_scores() const;
  SelectArgs select() const;
  MergeTopKArgs merge_top_k() const;
  TopKArgs top_k() const;
  AttentionArgs sparse_attention() const;
  AttentionArgs masked_attention() const;
  MergeAttentionArgs merge_attention() const;
  SampleArgs sample() const;

  Random random;
  bool lengths_include_new = false;
  const Array row_offsets{Ints{0, 1, 6, 8}};
  const Array cache_lengths{Ints{30, 14, 21}};
  const Array cache_starts{Ints{0, 5, 64}};
  const Array page_table{Ints{7, 2, 9, 0, 4, 11, 1, 6, 3, 10, 5, 8}, {kRequests, kTableWidth}};
  const Array tail_slots{Ints{2, 0, 1}};
  const Array padded_lengths{Ints{29, 40, 20}};
  const Array slots{Ints{5, 80, 17, -1, 33, 64, 2, 95, 41}};
  const Array starts{Ints{0, 1, 0, 0, 2, 0, 0, 1, 0}};
  const Array ends{Ints{7, 300, 3, 9, 9, 9, 4, 9, 9}};
  const Array counts{Ints{3, 1, 2, 3, 3, 0, 3, 2, 3}};
  const Array parents{Ints{-1, -1, 0, 0, 2, 1, -1, 0, -1}};
  const Array indices{DType::kInt32, {kRows, kChosen}};
  const Array part_indices{DType::kInt32, {2, kRows, kChosen}};

  const Array latents{DType::kUInt8, {kPages, kPageSize, 656}};
  const Array index_keys{DType::kUInt8, {kPages, kPageSize, 132}};
  const Array tail{random, DType::kBFloat16, {kRequests, 2, 6, 128}};
  const Array new_latents{random, DType::kBFloat16, {kRows, 576}};
  const Array new_keys{random, DType::kBFloat16, {kRows, 128}};
  const Array gates{random, DType::kBFloat16, {kRows, 128}};
  const Array ape{random, DType::kFloat32, {kPool, 128}};
  const Array raw_index_q{random, DType::kFloat16, {kRows, kHeads, 128}};
  const Array index_q{random, DType::kFloat8E4M3, {kRows, kHeads, 128}};
  const Array weights{random, DType::kFloat32, {kRows, kHeads}};
  const Array q{random, DType::kBFloat16, {kRows, kHeads, 576}};
  const Array sinks{random, DType::kFloat32, {kHeads}};
  const Array bias{random, DType::kFloat32, {kRows, 1, 25}};
  const Array part_scores{random, DType::kFloat32, {2, kRows, kChosen}};
  const Array part_outs{random, DType::kBFloat16, {2, kRows, kHeads, 512}};
  const Array part_lses{random, DType::kFloat32, {2, kRows, kHeads}};
  const Array logits{random, DType::kFloat32, {kRows, kVocabulary}};
  const Array gains{random, DType::kBFloat16, {512}};
  const Array angles{random, DType::kFloat32, {kCapacity, 64}};

  const Array gathered{DType::kFloat32, {kRows, 576}};
  const Array rotated_q{DType::kBFloat16, {kRows, kHeads, 576}};
  const Array quantized_q{DType::kFloat8E4M3, {kRows, kHeads, 128}};
  const Array scaled_weights{DType::kFloat32, {kRows, kHeads}};
  const Array scores{DType::kFloat32, {kRows, kCapacity}};
  const Array positions{DType::kInt32, {kRows, kExpanded}};
  const Array lengths{DType::kInt32, {kRows}};
  const Array best_values{DType::kFloat32, {kRows, kChosen}};
  const Array best_indices{DType::kInt32, {kRows, kChosen}};
  const Array out{DType::kBFloat16, {kRows, kHeads, 512}};
  const Array lse{DType::kFloat32, {kRows, kHeads}};
  const Array max_logits{DType::kFloat32, {kRows, kHeads}};
  const Array tokens{DType::kInt32, {kRows}};
  const Array valid{DType::kBool, {kRows}};
};

}  // namespace sparsemla::test
