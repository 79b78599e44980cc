// The reference back end: plain loops that read like the contract. Other host back ends may reuse these.
#pragma once

#include <cstddef>

#include "backends/backend.h"

namespace sparsemla::reference {

Status append(const AppendProblem& problem, const Launch& launch);
Status gather(const GatherProblem& problem, const Launch& launch);
Status quantize_queries(const QuantizeQueriesProblem& problem, const Launch& launch);
Status norm_rope(const NormRopeProblem& problem, const Launch& launch);
Status copy_entries(const CopyEntriesProblem& problem, const Launch& launch);

Status append_pooled(const AppendPooledProblem& problem, const Launch& launch);
Status expand_pools(const ExpandPoolsProblem& problem, const Launch& launch);

Status index_scores(const IndexScoresProblem& problem, const Launch& launch);
size_t index_scores_workspace(const IndexScoresProblem& problem, int device);
Status select(const SelectProblem& problem, const Launch& launch);
size_t select_workspace(const SelectProblem& problem, int device);
Status merge_top_k(const MergeTopKProblem& problem, const Launch& launch);
size_t merge_top_k_workspace(const MergeTopKProblem& problem, int device);

Status top_k(const TopKProblem& problem, const Launch& launch);
size_t top_k_workspace(const TopKProblem& problem, int device);

Status attention(const GroupedAttentionProblem& problem, const Launch& launch);
Status merge_attention(const MergeAttentionProblem& problem, const Launch& launch);

Status sample(const SampleProblem& problem, const Launch& launch);
size_t sample_workspace(const SampleProblem& problem, int device);

using EntryDecoder = void (*)(const CacheView& cache, Entry entry, float* values);

// One row of the operations whose rows are independent, for callers that bring their own threads.
void append_row(const AppendProblem& problem, int32_t row);
void gather_row(const GatherProblem& problem, int32_t row, EntryDecoder decode);
void quantize_queries_row(const QuantizeQueriesProblem& problem, int32_t row);
void norm_rope_row(const NormRopeProblem& problem, int32_t row);
void copy_entry(const CopyEntriesProblem& problem, CopyPass pass, std::byte* workspace, int32_t row);
void expand_pools_row(const ExpandPoolsProblem& problem, int32_t row);
void attend_with_heads(const GroupedAttentionProblem& problem, int32_t row, Range heads);  // All of one group.
void merge_attention_row(const MergeAttentionProblem& problem, int32_t row);
void merge_top_k_row(const MergeTopKProblem& problem, int32_t row, std::byte* workspace);

// The two steps of append_pooled. Every row's pool must be written before any tail is.
void append_pools_row(const AppendPooledProblem& problem, int32_t row);
void append_tail_request(const AppendPooledProblem& problem, int32_t index);

// Completes a row of select whose first `count` indices hold the chosen columns in ascending order:
// expands pools and converts to slots unless they are blocks, fills the rest with -1 and writes the length.
void finish_selection(const SelectProblem& problem, const Choice& choice, const Token& token, const SelectionRow& out,
                      int32_t count);

}  // namespace sparsemla::reference
