#include "operation.h"

namespace sparsemla::python {
namespace {

QuantizeIndexQueriesArgs read_arguments(Call& call, handle q, handle weights, handle batch, handle norm,
                                        handle rotation, handle weight_scale, handle scale_rule, handle hadamard,
                                        handle out) {
  const Needs& needs = norm.is_none() && rotation.is_none() ? kAnyFloat : kAlignedFloats;
  auto args = EVERY_FIELD(QuantizeIndexQueriesArgs, {.q = call.input(ARG(q), needs),
                                                     .weights = call.input(ARG(weights), kAnyFloat),
                                                     .scale_rule = to_scale_rule(ARG(scale_rule)),
                                                     .hadamard = ARG(hadamard).flag(),
                                                     .out_q = {},
                                                     .out_weights = {},
                                                     .batch = batch.is_none() ? Batch{} : to_batch(call, ARG(batch)),
                                                     .norm = to_norm(call, ARG(norm)),
                                                     .rotation = to_rotation(call, ARG(rotation)),
                                                     .weight_scale = ARG(weight_scale).real()});
  const int64_t rows = extent(args.q, 0);
  const int64_t heads = extent(args.q, 1);
  call.expect_outputs(out, 2);
  args.out_q = call.output("q", {rows, heads, extent(args.q, 2)}, DType::kFloat8E4M3, kIndexQueries);
  args.out_weights = call.output("weights", {rows, heads}, DType::kFloat32, kFloat32);
  return args;
}

const Operation<QuantizeIndexQueriesArgs, quantize_index_queries> kOperation("quantize_index_queries", read_arguments);

}  // namespace
}  // namespace sparsemla::python
