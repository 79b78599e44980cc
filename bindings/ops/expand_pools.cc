#include "core/limits.h"
#include "operation.h"

namespace sparsemla::python {
namespace {

ExpandPoolsArgs read_arguments(Call& call, handle pool_ids, handle batch, handle kpool, handle always_select_tail,
                               handle packed, handle out) {
  auto args = EVERY_FIELD(ExpandPoolsArgs, {.pool_ids = call.indices(ARG(pool_ids)),
                                            .batch = to_batch(call, ARG(batch)),
                                            .kpool = ARG(kpool).integer(1, kMaxPool),
                                            .always_select_tail = ARG(always_select_tail).flag(),
                                            .packed = ARG(packed).flag(),
                                            .out = {}});
  const int64_t columns = expanded_columns(extent(args.pool_ids, 1), args.kpool, args.always_select_tail);
  call.expect_outputs(out, 1);
  args.out = call.output("out", {extent(args.pool_ids, 0), columns}, DType::kInt32, kInt32);
  return args;
}

const Operation<ExpandPoolsArgs, expand_pools> kOperation("expand_pools", read_arguments);

}  // namespace
}  // namespace sparsemla::python
