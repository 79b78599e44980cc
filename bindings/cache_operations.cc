#include "definitions.h"
#include "structures.h"

namespace sparsemla::python {
namespace {

using nb::handle;

nb::object call_append(handle cache, handle rows, handle batch, handle slots, handle scale_rule, handle hadamard,
                       handle backend, handle workspace) {
  Call call("append", backend, workspace);
  const AppendArgs args{.cache = to_cache(call, ARG(cache), Access::kWrite),
                        .rows = call.input(ARG(rows), kAnyFloat),
                        .batch = batch.is_none() ? Batch{} : to_batch(call, ARG(batch)),
                        .slots = call.optional_indices(ARG(slots)),
                        .scale_rule = to_scale_rule(ARG(scale_rule)),
                        .hadamard = ARG(hadamard).flag()};
  return call.run(append, args);
}

nb::object call_gather(handle cache, handle slots, handle out, handle backend, handle workspace) {
  Call call("gather", backend, workspace);
  GatherArgs args{.cache = to_cache(call, ARG(cache)), .slots = call.indices(ARG(slots))};
  int width = 0;
  static_cast<void>(cache_width(args.cache, width));  // gather reports a bad cache in its own name.
  call.expect_outputs(out, 1);
  args.out = call.output("out", {extent(args.slots, 0), width}, DType::kFloat32, kFloat32);
  return call.run(gather, args);
}

nb::object call_append_pooled(handle cache, handle keys, handle gates, handle ape, handle tail, handle batch,
                              handle max_drafts, handle tail_slots, handle scale_rule, handle hadamard, handle backend,
                              handle workspace) {
  Call call("append_pooled", backend, workspace);
  const AppendPooledArgs args{.cache = to_cache(call, ARG(cache), Access::kWrite),
                              .keys = call.input(ARG(keys), kAnyFloat),
                              .gates = call.input(ARG(gates), kAnyFloat),
                              .ape = call.input(ARG(ape), kFloat32),
                              .tail = call.updated(ARG(tail), kAnyFloat),
                              .batch = to_batch(call, ARG(batch)),
                              .tail_slots = call.optional_indices(ARG(tail_slots)),
                              .scale_rule = to_scale_rule(ARG(scale_rule)),
                              .hadamard = ARG(hadamard).flag(),
                              .max_drafts = ARG(max_drafts).integer(0)};
  return call.run(append_pooled, args);
}

nb::object call_validate(handle batch, handle cache, handle kpool, handle require_pages, handle slots, handle tail,
                         handle tail_slots, handle parents, handle backend) {
  Call call("validate", backend, nb::none());
  call.forbid_tracing();
  const ValidateArgs args{.batch = batch.is_none() ? Batch{} : to_batch(call, ARG(batch)),
                          .keys = to_keys(call, ARG(cache)),
                          .kpool = ARG(kpool).integer(1),
                          .require_pages = ARG(require_pages).flag(),
                          .slots = call.optional_indices(ARG(slots)),
                          .tail = call.optional_input(ARG(tail), kAnyFloat),
                          .tail_slots = call.optional_indices(ARG(tail_slots)),
                          .parents = call.optional_indices(ARG(parents))};
  return call.run(validate, args);
}

}  // namespace

void define_cache_operations(nb::module_& module) {
  define_operation(module, "append", call_append);
  define_operation(module, "gather", call_gather);
  define_operation(module, "append_pooled", call_append_pooled);
  define_operation(module, "validate", call_validate);
}

}  // namespace sparsemla::python
