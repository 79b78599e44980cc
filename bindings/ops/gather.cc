#include "operation.h"

namespace sparsemla::python {
namespace {

GatherArgs read_arguments(Call& call, handle cache, handle slots, handle out) {
  auto args =
      EVERY_FIELD(GatherArgs, {.cache = to_cache(call, ARG(cache)), .slots = call.indices(ARG(slots)), .out = {}});
  call.expect_outputs(out, 1);
  args.out =
      call.output("out", {extent(args.slots, 0), head_shape_of(args.cache).key_width}, DType::kFloat32, kFloat32);
  return args;
}

const Operation<GatherArgs, gather> kOperation("gather", read_arguments);

}  // namespace
}  // namespace sparsemla::python
