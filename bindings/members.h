// The members of each struct of arguments, for code that treats them all alike.
#pragma once

#include <tuple>

#include "mask_steps.h"
#include "sparsemla/sparsemla.h"

namespace sparsemla::python {

inline auto members(Batch& x) {
  return std::tie(x.row_offsets, x.cache_lengths, x.lengths_include_new, x.cache_starts);
}

inline auto members(PagedCache& x) { return std::tie(x.data, x.format, x.page_table, x.scale, x.scales); }

inline auto members(Keys& x) { return std::tie(x.cache, x.indices, x.lengths, x.physical); }

inline auto members(MaskStep& x) { return std::tie(x.kind, x.size, x.causal, x.tensor); }

inline auto members(Selection& x) { return std::tie(x.indices, x.lengths, x.scores); }

inline auto members(IndexQuery& x) {
  return std::tie(x.q, x.weights, x.cache, x.batch, x.kpool, x.causal, x.starts, x.ends);
}

template <class T>
auto members(PerRow<T>& x) {
  return std::tie(x.value, x.values);
}

inline auto members(Seed& x) { return std::tie(x.value, x.values); }

inline auto members(AppendArgs& x) { return std::tie(x.cache, x.rows, x.batch, x.slots, x.scale_rule, x.hadamard); }

inline auto members(GatherArgs& x) { return std::tie(x.cache, x.slots, x.out); }

inline auto members(AppendPooledArgs& x) {
  return std::tie(x.cache, x.keys, x.gates, x.ape, x.tail, x.batch, x.tail_slots, x.scale_rule, x.hadamard,
                  x.max_drafts);
}

inline auto members(QuantizeIndexQueriesArgs& x) {
  return std::tie(x.q, x.weights, x.scale_rule, x.hadamard, x.out_q, x.out_weights);
}

inline auto members(Masked<IndexScoresArgs>& x) { return std::tie(x.query, x.mask_steps, x.out); }

inline auto members(Masked<SelectArgs>& x) {
  return std::tie(x.query, x.mask_steps, x.k, x.expand, x.always_select_tail, x.slots_in, x.out);
}

inline auto members(ExpandPoolsArgs& x) {
  return std::tie(x.pool_ids, x.batch, x.kpool, x.always_select_tail, x.packed, x.out);
}

inline auto members(MergeTopKArgs& x) { return std::tie(x.scores, x.indices, x.k, x.out); }

inline auto members(Masked<AttentionArgs>& x) {
  return std::tie(x.q, x.q_rope, x.keys, x.batch, x.scale, x.extra, x.mask_steps, x.sinks, x.splits, x.batch_invariant,
                  x.out, x.lse, x.max_logits);
}

inline auto members(MergeAttentionArgs& x) { return std::tie(x.outs, x.lses, x.sinks, x.out, x.lse); }

inline auto members(TopKArgs& x) {
  return std::tie(x.x, x.k, x.row_k, x.starts, x.ends, x.largest, x.order, x.out_values, x.out_indices);
}

inline auto members(SampleArgs& x) {
  return std::tie(x.logits, x.top_k, x.temperature, x.top_p, x.min_p, x.rule, x.seed, x.offset, x.out_tokens,
                  x.out_valid);
}

inline auto members(ValidateArgs& x) {
  return std::tie(x.batch, x.keys, x.kpool, x.require_pages, x.slots, x.tail, x.tail_slots, x.parents);
}

template <class T>
concept HasMembers = requires(T& value) {
  members(value);
};

}  // namespace sparsemla::python
