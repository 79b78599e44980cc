#include "operation.h"

namespace sparsemla::python {
namespace {

ValidateArgs read_arguments(Call& call, handle batch, handle cache, handle kpool, handle require_pages, handle slots,
                            handle tail, handle tail_slots, handle parents) {
  return EVERY_FIELD(ValidateArgs, {.batch = batch.is_none() ? Batch{} : to_batch(call, ARG(batch)),
                                    .keys = to_keys(call, ARG(cache)),
                                    .kpool = ARG(kpool).integer(1),
                                    .require_pages = ARG(require_pages).flag(),
                                    .slots = call.optional_indices(ARG(slots)),
                                    .tail = call.optional_input(ARG(tail), kAnyFloat),
                                    .tail_slots = call.optional_indices(ARG(tail_slots)),
                                    .parents = call.optional_indices(ARG(parents))});
}

const Operation<ValidateArgs, validate, Tracing::kForbidden> kOperation("validate", read_arguments);

}  // namespace
}  // namespace sparsemla::python
