#include "core/limits.h"
#include "operation.h"

namespace sparsemla::python {
namespace {

SelectArgs read_arguments(Call& call, handle q, handle weights, handle cache, handle batch, handle k, handle kpool,
                          handle causal, handle expand, handle always_select_tail, handle starts, handle ends,
                          handle mask, handle slots_in, handle return_scores, handle out) {
  auto args = EVERY_FIELD(SelectArgs,
                          {.query = to_index_query(call, q, weights, cache, batch, kpool, causal, starts, ends, mask),
                           .k = ARG(k).integer(0, kMaxColumns),
                           .expand = ARG(expand).flag(),
                           .always_select_tail = ARG(always_select_tail).flag(),
                           .slots_in = slots_in.is_none() ? PagedCache{} : to_cache(call, ARG(slots_in)),
                           .out = {}});
  const int64_t columns = args.expand ? expanded_columns(args.k, args.query.kpool, args.always_select_tail) : args.k;
  args.out = selection_outputs(call, out, extent(args.query.q, 0), columns, args.k, ARG(return_scores).flag());
  return args;
}

const Operation<SelectArgs, select> kOperation("select", read_arguments);

}  // namespace
}  // namespace sparsemla::python
