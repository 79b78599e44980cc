#include "operation.h"

namespace sparsemla::python {
namespace {

CopyEntriesArgs read_arguments(Call& call, handle cache, handle sources, handle destinations, handle disjoint) {
  return EVERY_FIELD(CopyEntriesArgs, {.cache = to_cache(call, ARG(cache), Access::kWrite),
                                       .sources = call.indices(ARG(sources)),
                                       .destinations = call.indices(ARG(destinations)),
                                       .disjoint = ARG(disjoint).flag()});
}

const Operation<CopyEntriesArgs, copy_entries> kOperation("copy_entries", read_arguments);

}  // namespace
}  // namespace sparsemla::python
