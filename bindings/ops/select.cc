#include "core/limits.h"
#include "operation.h"

namespace sparsemla::python {
namespace {

SelectArgs read_arguments(Call& call, handle q, handle weights, handle cache, handle batch, handle k, handle kpool,
                          handle causal, handle expand, handle always_select_tail, handle starts, handle ends,
                          handle mask, handle slots_in, handle return_scores, handle relu, handle groups, handle within,
                          handle block, handle first, handle last, handle entry_k, handle out) {
  const IndexQueryHandles query{q, weights, cache, batch, kpool, causal, starts, ends, mask, relu, groups, within};
  auto args = EVERY_FIELD(SelectArgs, {.query = to_index_query(call, query),
                                       .k = ARG(k).integer(0, kMaxColumns),
                                       .expand = ARG(expand).flag(),
                                       .always_select_tail = ARG(always_select_tail).flag(),
                                       .slots_in = slots_in.is_none() ? PagedCache{} : to_cache(call, ARG(slots_in)),
                                       .out = {},
                                       .block = ARG(block).integer(1, kMaxColumns),
                                       .first = ARG(first).integer(0, kMaxColumns),
                                       .last = ARG(last).integer(0, kMaxColumns),
                                       .entry_k = optional_integer(ARG(entry_k), 0, kMaxColumns),
                                       .entries_out = {}});
  const bool scores = ARG(return_scores).flag();
  const auto output = [&](int count, bool expands, bool entries) {
    const int64_t columns = expands ? expanded_columns(count, args.query.kpool, args.always_select_tail) : count;
    return selection_output(call, leading_axes(args.query), columns, count, scores, entries);
  };
  expect_selections(call, out, args.entry_k.has_value(), scores);
  args.out = output(args.k, args.expand && args.block == 1, /*entries=*/false);
  if (args.entry_k) args.entries_out = output(*args.entry_k, args.expand, /*entries=*/true);
  return args;
}

const Operation<SelectArgs, select> kOperation("select", read_arguments);

}  // namespace
}  // namespace sparsemla::python
