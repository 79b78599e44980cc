#include "operation.h"

namespace sparsemla::python {
namespace {

IndexScoresArgs read_arguments(Call& call, handle q, handle weights, handle cache, handle batch, handle kpool,
                               handle causal, handle starts, handle ends, handle mask, handle relu, handle groups,
                               handle within, handle out) {
  const IndexQueryHandles query{q, weights, cache, batch, kpool, causal, starts, ends, mask, relu, groups, within};
  auto args = EVERY_FIELD(IndexScoresArgs, {.query = to_index_query(call, query), .out = {}});
  std::vector<int64_t> shape = leading_axes(args.query);
  shape.push_back(extent(args.query.cache.page_table, 1) * extent(args.query.cache.data, 1));
  call.expect_outputs(out, 1);
  args.out = call.output("out", shape, DType::kFloat32, kFloat32);
  return args;
}

const Operation<IndexScoresArgs, index_scores> kOperation("index_scores", read_arguments);

}  // namespace
}  // namespace sparsemla::python
