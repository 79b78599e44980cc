#include "core/limits.h"
#include "operation.h"

namespace sparsemla::python {
namespace {

AppendPooledArgs read_arguments(Call& call, handle cache, handle keys, handle gates, handle ape, handle tail,
                                handle batch, handle max_drafts, handle tail_slots, handle scale_rule, handle hadamard,
                                handle kpool, handle overlap, handle norm, handle rotation) {
  return EVERY_FIELD(AppendPooledArgs, {.cache = to_cache(call, ARG(cache), Access::kWrite),
                                        .keys = call.input(ARG(keys), kAnyFloat),
                                        .gates = call.optional_input(ARG(gates), kAnyFloat),
                                        .ape = call.optional_input(ARG(ape), kFloat32),
                                        .tail = call.updated(ARG(tail), kAnyFloat),
                                        .batch = to_batch(call, ARG(batch)),
                                        .tail_slots = call.optional_indices(ARG(tail_slots)),
                                        .scale_rule = to_scale_rule(ARG(scale_rule)),
                                        .hadamard = ARG(hadamard).flag(),
                                        .max_drafts = ARG(max_drafts).integer(0),
                                        .kpool = optional_integer(ARG(kpool), 1, kMaxPool),
                                        .overlap = ARG(overlap).flag(),
                                        .norm = to_norm(call, ARG(norm)),
                                        .rotation = to_rotation(call, ARG(rotation))});
}

const Operation<AppendPooledArgs, append_pooled> kOperation("append_pooled", read_arguments);

}  // namespace
}  // namespace sparsemla::python
