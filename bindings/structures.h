// Reads Python's Batch, PagedCache, Keys and masks into those of the C++ API, and makes its Selection.
#pragma once

#include "call.h"
#include "mask_steps.h"

namespace sparsemla::python {

void set_structure_classes(nb::handle batch, nb::handle cache, nb::handle keys, nb::handle mask, nb::handle selection);

enum class Access { kRead, kWrite };

Batch to_batch(Call& call, const Argument& batch);
PagedCache to_cache(Call& call, const Argument& cache, Access access = Access::kRead);
Keys to_keys(Call& call, const Argument& keys);
MaskSteps to_mask_steps(Call& call, const Argument& mask);
ScaleRule to_scale_rule(const Argument& rule);

// From a tuple of indices, lengths and perhaps scores.
nb::object to_selection(const nb::object& results);

}  // namespace sparsemla::python
