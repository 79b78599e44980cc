#include "core/limits.h"
#include "definitions.h"
#include "structures.h"

namespace sparsemla::python {
namespace {

using nb::handle;

constexpr Needs kIndexQueries{"float8_e4m3fn", kVectorBytes};

IndexQuery to_query(Call& call, handle q, handle weights, handle cache, handle batch, handle kpool, handle causal,
                    handle starts, handle ends) {
  return {.q = call.input(ARG(q), kIndexQueries),
          .weights = call.input(ARG(weights), kFloat32),
          .cache = to_cache(call, ARG(cache)),
          .batch = to_batch(call, ARG(batch)),
          .kpool = ARG(kpool).integer(1, kMaxPool),
          .causal = ARG(causal).flag(),
          .starts = call.optional_indices(ARG(starts)),
          .ends = call.optional_indices(ARG(ends))};
}

int64_t expanded_columns(int64_t pools, int kpool, bool tail) { return pools * kpool + (tail ? kpool - 1 : 0); }

Selection selection_outputs(Call& call, handle out, int64_t rows, int64_t columns, int k, bool scores) {
  call.expect_outputs(out, scores ? 3 : 2, /*spare=*/!scores);
  return {.indices = call.output("indices", {rows, columns}, DType::kInt32, kInt32),
          .lengths = call.output("lengths", {rows}, DType::kInt32, kInt32),
          .scores = scores ? call.output("scores", {rows, k}, DType::kFloat32, kFloat32) : Tensor{}};
}

nb::object call_quantize(handle q, handle weights, handle scale_rule, handle hadamard, handle out, handle backend,
                         handle workspace) {
  Call call("quantize_index_queries", backend, workspace);
  QuantizeIndexQueriesArgs args{.q = call.input(ARG(q), kAnyFloat),
                                .weights = call.input(ARG(weights), kAnyFloat),
                                .scale_rule = to_scale_rule(ARG(scale_rule)),
                                .hadamard = ARG(hadamard).flag()};
  const int64_t rows = extent(args.q, 0);
  const int64_t heads = extent(args.q, 1);
  call.expect_outputs(out, 2);
  args.out_q = call.output("q", {rows, heads, extent(args.q, 2)}, DType::kFloat8E4M3, kIndexQueries);
  args.out_weights = call.output("weights", {rows, heads}, DType::kFloat32, kFloat32);
  return call.run(quantize_index_queries, args);
}

nb::object call_index_scores(handle q, handle weights, handle cache, handle batch, handle kpool, handle causal,
                             handle starts, handle ends, handle mask, handle out, handle backend, handle workspace) {
  Call call("index_scores", backend, workspace);
  Masked<IndexScoresArgs> args{{.query = to_query(call, q, weights, cache, batch, kpool, causal, starts, ends)}};
  args.set_mask(to_mask_steps(call, ARG(mask)));
  const int64_t capacity = extent(args.query.cache.page_table, 1) * extent(args.query.cache.data, 1);
  call.expect_outputs(out, 1);
  args.out = call.output("out", {extent(args.query.q, 0), capacity}, DType::kFloat32, kFloat32);
  return call.run(index_scores, args);
}

nb::object call_select(handle q, handle weights, handle cache, handle batch, handle k, handle kpool, handle causal,
                       handle expand, handle always_select_tail, handle starts, handle ends, handle mask,
                       handle slots_in, handle return_scores, handle out, handle backend, handle workspace) {
  Call call("select", backend, workspace);
  Masked<SelectArgs> args{{.query = to_query(call, q, weights, cache, batch, kpool, causal, starts, ends),
                           .k = ARG(k).integer(0, kMaxColumns),
                           .expand = ARG(expand).flag(),
                           .always_select_tail = ARG(always_select_tail).flag(),
                           .slots_in = slots_in.is_none() ? PagedCache{} : to_cache(call, ARG(slots_in))}};
  args.set_mask(to_mask_steps(call, ARG(mask)));
  const int64_t columns = args.expand ? expanded_columns(args.k, args.query.kpool, args.always_select_tail) : args.k;
  args.out = selection_outputs(call, out, extent(args.query.q, 0), columns, args.k, ARG(return_scores).flag());
  return to_selection(call.run<SelectArgs>(select, args));
}

nb::object call_expand_pools(handle pool_ids, handle batch, handle kpool, handle always_select_tail, handle packed,
                             handle out, handle backend, handle workspace) {
  Call call("expand_pools", backend, workspace);
  ExpandPoolsArgs args{.pool_ids = call.indices(ARG(pool_ids)),
                       .batch = to_batch(call, ARG(batch)),
                       .kpool = ARG(kpool).integer(1, kMaxPool),
                       .always_select_tail = ARG(always_select_tail).flag(),
                       .packed = ARG(packed).flag()};
  const int64_t columns = expanded_columns(extent(args.pool_ids, 1), args.kpool, args.always_select_tail);
  call.expect_outputs(out, 1);
  args.out = call.output("out", {extent(args.pool_ids, 0), columns}, DType::kInt32, kInt32);
  return call.run(expand_pools, args);
}

nb::object call_merge_top_k(handle scores, handle indices, handle k, handle out, handle backend, handle workspace) {
  Call call("merge_top_k", backend, workspace);
  MergeTopKArgs args{.scores = call.input(ARG(scores), kFloat32),
                     .indices = call.indices(ARG(indices)),
                     .k = ARG(k).integer(0, kMaxColumns)};
  args.out = selection_outputs(call, out, extent(args.scores, 1), args.k, args.k, /*scores=*/true);
  return to_selection(call.run(merge_top_k, args));
}

}  // namespace

void define_indexer_operations(nb::module_& module) {
  define_operation(module, "quantize_index_queries", call_quantize);
  define_operation(module, "index_scores", call_index_scores);
  define_operation(module, "select", call_select);
  define_operation(module, "expand_pools", call_expand_pools);
  define_operation(module, "merge_top_k", call_merge_top_k);
}

}  // namespace sparsemla::python
