#include "operation.h"

namespace sparsemla::python {
namespace {

AppendArgs read_arguments(Call& call, handle cache, handle rows, handle batch, handle slots, handle scale_rule,
                          handle hadamard) {
  return EVERY_FIELD(AppendArgs, {.cache = to_cache(call, ARG(cache), Access::kWrite),
                                  .rows = call.input(ARG(rows), kAnyFloat),
                                  .batch = batch.is_none() ? Batch{} : to_batch(call, ARG(batch)),
                                  .slots = call.optional_indices(ARG(slots)),
                                  .scale_rule = to_scale_rule(ARG(scale_rule)),
                                  .hadamard = ARG(hadamard).flag()});
}

const Operation<AppendArgs, append> kOperation("append", read_arguments);

}  // namespace
}  // namespace sparsemla::python
