#include <array>
#include <optional>

#include "operation.h"

namespace sparsemla::python {
namespace {

constexpr Needs kHeads{"bfloat16 or float16", kVectorBytes};

AttentionArgs read_arguments(Call& call, handle q, handle keys, handle batch, handle scale, handle extra, handle mask,
                             handle sinks, handle splits, handle batch_invariant, handle return_max_logits,
                             handle softcap, handle gate, handle out) {
  const bool pair = is_pair(ARG(q), "(q_latent, q_rope)");
  auto args = EVERY_FIELD(
      AttentionArgs, {.q = call.input(pair ? call.member(ARG(q), nb::object(q[0]), "q_latent") : ARG(q), kHeads),
                      .q_rope = pair ? call.input(call.member(ARG(q), nb::object(q[1]), "q_rope"), kHeads) : Tensor{},
                      .keys = to_keys(call, ARG(keys)),
                      .batch = batch.is_none() ? Batch{} : to_batch(call, ARG(batch)),
                      .scale = ARG(scale).real(),
                      .extra = extra.is_none() ? Keys{} : to_keys(call, ARG(extra)),
                      .mask = to_mask(call, ARG(mask)),
                      .sinks = call.optional_input(ARG(sinks), kFloat32),
                      .splits = splits.is_none() ? 0 : ARG(splits).integer(1),
                      .batch_invariant = ARG(batch_invariant).flag(),
                      .out = {},
                      .lse = {},
                      .max_logits = {},
                      .softcap = softcap.is_none() ? std::nullopt : std::optional(ARG(softcap).real()),
                      .gate = call.optional_input(ARG(gate), kAnyFloat)});
  const bool max_logits = ARG(return_max_logits).flag();
  const std::array heads{extent(args.q, 0), extent(args.q, 1)};
  call.expect_outputs(out, max_logits ? 3 : 2);
  args.out = call.output("out", {heads[0], heads[1], head_shape_of(args.keys.cache).value_width}, args.q.dtype, kHeads);
  args.lse = call.output("lse", heads, DType::kFloat32, kFloat32);
  if (max_logits) args.max_logits = call.output("max_logits", heads, DType::kFloat32, kFloat32);
  return args;
}

const Operation<AttentionArgs, attention> kOperation("attention", read_arguments);

}  // namespace
}  // namespace sparsemla::python
