#include <vector>

#include "core/limits.h"
#include "operation.h"

namespace sparsemla::python {
namespace {

constexpr Needs kRanked{"float32, bfloat16, float16, int32 or int64"};

TopKArgs read_arguments(Call& call, handle x, handle k, handle row_k, handle starts, handle ends, handle largest,
                        handle order, handle out) {
  auto args = EVERY_FIELD(
      TopKArgs, {.x = call.input(ARG(x), kRanked),
                 .k = ARG(k).integer(0, kMaxColumns),
                 .row_k = call.optional_indices(ARG(row_k), /*contiguous=*/true),
                 .starts = call.optional_indices(ARG(starts), /*contiguous=*/true),
                 .ends = call.optional_indices(ARG(ends), /*contiguous=*/true),
                 .largest = ARG(largest).flag(),
                 .order = ARG(order).choice<TopKOrder>({{"value", TopKOrder::kValue}, {"index", TopKOrder::kIndex}}),
                 .out_values = {},
                 .out_indices = {}});
  std::vector<int64_t> shape = leading_shape(x, args.x);
  shape.push_back(args.k);
  call.expect_outputs(out, 2);
  args.out_values = call.output("values", shape, args.x.dtype, kRanked);
  args.out_indices = call.output("indices", shape, DType::kInt32, {"int32 or int64"});
  return args;
}

const Operation<TopKArgs, top_k> kOperation("top_k", read_arguments);

}  // namespace
}  // namespace sparsemla::python
