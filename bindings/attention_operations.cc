#include <array>
#include <string>

#include "definitions.h"
#include "structures.h"

namespace sparsemla::python {
namespace {

using nb::handle;

constexpr int64_t kValueWidth = 512;
constexpr Needs kHeads{"bfloat16 or float16", kVectorBytes};

void read_queries(Call& call, const Argument& q, AttentionArgs& args) {
  if (!PyTuple_Check(q.value.ptr()) && !PyList_Check(q.value.ptr())) {
    args.q = call.input(q, kHeads);
    return;
  }
  if (const size_t count = nb::len(q.value); count != 2) {
    q.raise_value_error("has " + std::to_string(count) + " entries, but must be a tensor or (q_latent, q_rope)");
  }
  args.q = call.input(call.member(q, nb::object(q.value[0]), "q_latent"), kHeads);
  args.q_rope = call.input(call.member(q, nb::object(q.value[1]), "q_rope"), kHeads);
}

nb::object call_attention(handle q, handle keys, handle batch, handle scale, handle extra, handle mask, handle sinks,
                          handle splits, handle batch_invariant, handle return_max_logits, handle out, handle backend,
                          handle workspace) {
  Call call("attention", backend, workspace);
  Masked<AttentionArgs> args;
  read_queries(call, ARG(q), args);
  args.keys = to_keys(call, ARG(keys));
  if (!batch.is_none()) args.batch = to_batch(call, ARG(batch));
  args.scale = ARG(scale).real();
  if (!extra.is_none()) args.extra = to_keys(call, ARG(extra));
  args.set_mask(to_mask_steps(call, ARG(mask)));
  args.sinks = call.optional_input(ARG(sinks), kFloat32);
  if (!splits.is_none()) args.splits = ARG(splits).integer(1);
  args.batch_invariant = ARG(batch_invariant).flag();

  const bool max_logits = ARG(return_max_logits).flag();
  const std::array heads{extent(args.q, 0), extent(args.q, 1)};
  call.expect_outputs(out, max_logits ? 3 : 2);
  args.out = call.output("out", {heads[0], heads[1], kValueWidth}, args.q.dtype, kHeads);
  args.lse = call.output("lse", heads, DType::kFloat32, kFloat32);
  if (max_logits) args.max_logits = call.output("max_logits", heads, DType::kFloat32, kFloat32);
  return call.run(attention, args);
}

nb::object call_merge_attention(handle outs, handle lses, handle sinks, handle out, handle backend, handle workspace) {
  Call call("merge_attention", backend, workspace);
  MergeAttentionArgs args{.outs = call.input(ARG(outs), kAnyFloat),
                          .lses = call.input(ARG(lses), kFloat32),
                          .sinks = call.optional_input(ARG(sinks), kFloat32)};
  const std::array heads{extent(args.outs, 1), extent(args.outs, 2)};
  call.expect_outputs(out, 2);
  args.out = call.output("out", {heads[0], heads[1], kValueWidth}, args.outs.dtype, kAnyFloat);
  args.lse = call.output("lse", heads, DType::kFloat32, kFloat32);
  return call.run(merge_attention, args);
}

}  // namespace

void define_attention_operations(nb::module_& module) {
  define_operation(module, "attention", call_attention);
  define_operation(module, "merge_attention", call_merge_attention);
}

}  // namespace sparsemla::python
