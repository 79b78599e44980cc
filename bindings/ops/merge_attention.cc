#include <array>

#include "operation.h"

namespace sparsemla::python {
namespace {

MergeAttentionArgs read_arguments(Call& call, handle outs, handle lses, handle sinks, handle out) {
  auto args = EVERY_FIELD(MergeAttentionArgs, {.outs = call.input(ARG(outs), kAnyFloat),
                                               .lses = call.input(ARG(lses), kFloat32),
                                               .sinks = call.optional_input(ARG(sinks), kFloat32),
                                               .out = {},
                                               .lse = {}});
  const std::array heads{extent(args.outs, 1), extent(args.outs, 2)};
  call.expect_outputs(out, 2);
  args.out = call.output("out", {heads[0], heads[1], extent(args.outs, 3)}, args.outs.dtype, kAnyFloat);
  args.lse = call.output("lse", heads, DType::kFloat32, kFloat32);
  return args;
}

const Operation<MergeAttentionArgs, merge_attention> kOperation("merge_attention", read_arguments);

}  // namespace
}  // namespace sparsemla::python
