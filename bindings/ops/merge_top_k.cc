#include "core/limits.h"
#include "operation.h"

namespace sparsemla::python {
namespace {

MergeTopKArgs read_arguments(Call& call, handle scores, handle indices, handle k, handle out) {
  auto args = EVERY_FIELD(MergeTopKArgs, {.scores = call.input(ARG(scores), kFloat32),
                                          .indices = call.indices(ARG(indices)),
                                          .k = ARG(k).integer(0, kMaxColumns),
                                          .out = {}});
  expect_selections(call, out, /*pair=*/false, /*scores=*/true);
  args.out = selection_output(call, {extent(args.scores, 1)}, args.k, args.k, /*scores=*/true);
  return args;
}

const Operation<MergeTopKArgs, merge_top_k> kOperation("merge_top_k", read_arguments);

}  // namespace
}  // namespace sparsemla::python
