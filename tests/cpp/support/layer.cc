#include "layer.h"

#include <numeric>

namespace sparsemla::test {
namespace {

void fill_cache(Random& random, const PagedCache& cache, int width) {
  Ints every_slot(Layer::kPages * Layer::kPageSize);
  std::iota(every_slot.begin(), every_slot.end(), 0);
  const Array slots(every_slot);
  const Array rows(random, DType::kFloat32, {std::ssize(every_slot), width});
  EXPECT_OK(run(append, {.cache = cache, .rows = rows, .slots = slots}));
}

}  // namespace

Layer::Layer(uint64_t seed) : random(seed) {
  fill_cache(random, latent_cache(), 576);
  fill_cache(random, index_cache(), 128);
  for (int32_t& index : indices.as<int32_t>()) index = uniform(random, -1, 13);
  std::iota(part_indices.as<int32_t>().begin(), part_indices.as<int32_t>().end(), -1);
}

std::vector<const Array*> Layer::device_values() const {
  return {&row_offsets, &cache_lengths, &cache_starts, &page_table, &tail_slots, &padded_lengths, &slots,
          &starts,      &ends,          &counts,       &parents,    &indices,    &part_indices};
}

Batch Layer::batch() const { return {row_offsets, cache_lengths, lengths_include_new, cache_starts}; }
PagedCache Layer::latent_cache() const { return {latents, Format::kDeepseekV32, page_table}; }
PagedCache Layer::index_cache() const { return {index_keys, Format::kIndexFp8, page_table}; }

IndexQuery Layer::index_query() const {
  return {.q = index_q,
          .weights = weights,
          .cache = index_cache(),
          .batch = batch(),
          .kpool = kPool,
          .starts = starts,
          .ends = ends};
}

AppendArgs Layer::append() const { return {.cache = latent_cache(), .rows = new_latents, .batch = batch()}; }

AppendArgs Layer::append_to_slots() const {
  return {.cache = index_cache(), .rows = new_keys, .slots = slots, .scale_rule = ScaleRule::kAmax, .hadamard = true};
}

AppendArgs Layer::append_prepared() const {
  AppendArgs args = append();
  args.norm = {.kind = NormKind::kRms, .weight = gains, .eps = 1e-6F, .end = 512};
  args.rotation = {.table = angles, .interleaved = true};
  return args;
}

NormRopeArgs Layer::norm_rope() const {
  return {.x = q, .rotation = {.table = angles, .positions = ends}, .out = rotated_q};
}

CopyEntriesArgs Layer::copy_entries() const { return {.cache = index_cache(), .sources = ends, .destinations = slots}; }

GatherArgs Layer::gather() const { return {.cache = latent_cache(), .slots = slots, .out = gathered}; }

AppendPooledArgs Layer::append_pooled() const {
  return {.cache = index_cache(),
          .keys = new_keys,
          .gates = gates,
          .ape = ape,
          .tail = tail,
          .batch = batch(),
          .tail_slots = tail_slots,
          .max_drafts = 2};
}

ExpandPoolsArgs Layer::expand_pools() const {
  return {.pool_ids = indices, .batch = batch(), .kpool = kPool, .always_select_tail = true, .out = positions};
}

QuantizeIndexQueriesArgs Layer::quantize() const {
  return {.q = raw_index_q, .weights = weights, .out_q = quantized_q, .out_weights = scaled_weights};
}

IndexScoresArgs Layer::index_scores() const { return {.query = index_query(), .out = scores}; }

SelectArgs Layer::select() const {
  return {.query = index_query(),
          .k = kChosen,
          .always_select_tail = true,
          .slots_in = latent_cache(),
          .out = {positions, lengths, best_values}};
}

MergeTopKArgs Layer::merge_top_k() const {
  return {.scores = part_scores, .indices = part_indices, .k = kChosen, .out = {best_indices, lengths, best_values}};
}

TopKArgs Layer::top_k() const {
  return {.x = logits,
          .k = kChosen,
          .row_k = counts,
          .starts = starts,
          .ends = ends,
          .out_values = best_values,
          .out_indices = best_indices};
}

AttentionArgs Layer::sparse_attention() const {
  return {.q = q,
          .keys = {.cache = latent_cache(), .indices = indices, .lengths = counts},
          .batch = batch(),
          .scale = 0.1F,
          .extra = {.cache = latent_cache(), .indices = indices, .physical = true},
          .sinks = sinks,
          .splits = 2,
          .out = out,
          .lse = lse,
          .max_logits = max_logits};
}

AttentionArgs Layer::masked_attention() const {
  const Mask local = masks::sliding_window(5) | masks::chunked(16);
  return {.q = q,
          .keys = {.cache = latent_cache()},
          .batch = batch(),
          .scale = 0.1F,
          .extra = {.cache = latent_cache(), .lengths = counts},
          .mask = local & masks::tree(parents) & masks::padding(padded_lengths) & masks::bias(bias) &
                  masks::relative_bias(bias),
          .out = out,
          .lse = lse};
}

MergeAttentionArgs Layer::merge_attention() const {
  return {.outs = part_outs, .lses = part_lses, .sinks = sinks, .out = out, .lse = lse};
}

SampleArgs Layer::sample() const {
  return {.logits = logits,
          .top_k = {.values = counts},
          .top_p = {0.9F},
          .seed = {0},
          .out_tokens = tokens,
          .out_valid = valid};
}

}  // namespace sparsemla::test
