#include "operation.h"

namespace sparsemla::python {
namespace {

IndexScoresArgs read_arguments(Call& call, handle q, handle weights, handle cache, handle batch, handle kpool,
                               handle causal, handle starts, handle ends, handle mask, handle out) {
  auto args = EVERY_FIELD(
      IndexScoresArgs,
      {.query = to_index_query(call, q, weights, cache, batch, kpool, causal, starts, ends, mask), .out = {}});
  const int64_t capacity = extent(args.query.cache.page_table, 1) * extent(args.query.cache.data, 1);
  call.expect_outputs(out, 1);
  args.out = call.output("out", {extent(args.query.q, 0), capacity}, DType::kFloat32, kFloat32);
  return args;
}

const Operation<IndexScoresArgs, index_scores> kOperation("index_scores", read_arguments);

}  // namespace
}  // namespace sparsemla::python
