#include "operation.h"

namespace sparsemla::python {
namespace {

NormRopeArgs read_arguments(Call& call, handle x, handle batch, handle norm, handle rotation, handle out) {
  auto args = EVERY_FIELD(NormRopeArgs, {.x = call.input(ARG(x), kAlignedFloats),
                                         .batch = batch.is_none() ? Batch{} : to_batch(call, ARG(batch)),
                                         .norm = to_norm(call, ARG(norm)),
                                         .rotation = to_rotation(call, ARG(rotation)),
                                         .out = {}});
  call.expect_outputs(out, 1);
  args.out = call.output("out", Shape(args.x.shape).first(args.x.rank), args.x.dtype, kAlignedFloats);
  call.allow_in_place();
  return args;
}

const Operation<NormRopeArgs, norm_rope> kOperation("norm_rope", read_arguments);

}  // namespace
}  // namespace sparsemla::python
