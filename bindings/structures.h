// Reads Python's arguments into the structs that several operations of the C++ API share.
#pragma once

#include "call.h"

namespace sparsemla::python {

void set_structure_classes(nb::handle batch, nb::handle cache, nb::handle keys, nb::handle mask, nb::handle selection,
                           nb::handle norm, nb::handle rotation);

inline constexpr Needs kIndexQueries{"float8_e4m3fn", kVectorBytes};

enum class Access { kRead, kWrite };

// Whether an argument is the pair with these `members`, and not one tensor.
bool is_pair(const Argument& argument, const char* members);

Batch to_batch(Call& call, const Argument& batch);
PagedCache to_cache(Call& call, const Argument& cache, Access access = Access::kRead);
Keys to_keys(Call& call, const Argument& keys);
Mask to_mask(Call& call, const Argument& mask);
Norm to_norm(Call& call, const Argument& norm);
Rotation to_rotation(Call& call, const Argument& rotation);
ScaleRule to_scale_rule(const Argument& rule);
IndexQuery to_index_query(Call& call, nb::handle q, nb::handle weights, nb::handle cache, nb::handle batch,
                          nb::handle kpool, nb::handle causal, nb::handle starts, nb::handle ends, nb::handle mask);

// All the results of a call, which then returns Python's Selection.
Selection selection_outputs(Call& call, nb::handle out, int64_t rows, int64_t columns, int k, bool scores);

}  // namespace sparsemla::python
