#include "operation.h"

namespace sparsemla::python {
namespace {

GatherArgs read_arguments(Call& call, handle cache, handle slots, handle out) {
  auto args = EVERY_FIELD(
      GatherArgs,
      {.cache = to_cache(call, ARG(cache)), .slots = call.indices(ARG(slots)), .out = {}, .out_values = {}});
  const int64_t rows = extent(args.slots, 0);
  const HeadShape shape = head_shape_of(args.cache);
  if (!args.cache.values.given()) {
    call.expect_outputs(out, 1);
    args.out = call.output("out", {rows, shape.key_width}, DType::kFloat32, kFloat32);
    return args;
  }
  const int64_t heads = extent(args.cache.data, 2);
  call.expect_outputs(out, 2);
  args.out = call.output("keys", {rows, heads, shape.key_width}, DType::kFloat32, kFloat32);
  args.out_values = call.output("values", {rows, heads, shape.value_width}, DType::kFloat32, kFloat32);
  return args;
}

const Operation<GatherArgs, gather> kOperation("gather", read_arguments);

}  // namespace
}  // namespace sparsemla::python
