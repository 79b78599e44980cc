#include "operation.h"

namespace sparsemla::python {
namespace {

AppendArgs read_arguments(Call& call, handle cache, handle rows, handle batch, handle slots, handle norm,
                          handle rotation, handle scale_rule, handle hadamard) {
  const PagedCache paged = to_cache(call, ARG(cache), Access::kWrite);
  const bool has_heads = paged.values.given();
  const bool pair = is_pair(ARG(rows), has_heads ? "(keys, values)" : "(latent, rope)");
  const Needs& needs = pair || !norm.is_none() || !rotation.is_none() ? kAlignedFloats : kAnyFloat;
  const auto part = [&](int index, const char* name) { return call.member(ARG(rows), nb::object(rows[index]), name); };
  return EVERY_FIELD(AppendArgs, {.cache = paged,
                                  .rows = call.input(pair ? part(0, has_heads ? "keys" : "latent") : ARG(rows), needs),
                                  .batch = batch.is_none() ? Batch{} : to_batch(call, ARG(batch)),
                                  .slots = call.optional_wide_indices(ARG(slots)),
                                  .scale_rule = to_scale_rule(ARG(scale_rule)),
                                  .hadamard = ARG(hadamard).flag(),
                                  .rope = pair && !has_heads ? call.input(part(1, "rope"), needs) : Tensor{},
                                  .norm = to_norm(call, ARG(norm)),
                                  .rotation = to_rotation(call, ARG(rotation)),
                                  .values = pair && has_heads ? call.input(part(1, "values"), kAnyFloat) : Tensor{}});
}

const Operation<AppendArgs, append> kOperation("append", read_arguments);

}  // namespace
}  // namespace sparsemla::python
