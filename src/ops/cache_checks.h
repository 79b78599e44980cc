#pragma once

#include <optional>

#include "core/batch_view.h"
#include "formats/cache_view.h"
#include "ops/checker.h"
#include "sparsemla/cache.h"

namespace sparsemla::ops {

// Null for a value outside the enumeration.
const FormatSpec* find_format(Format format);

// A cache whose slots can be addressed. With a `role`, its format must have that role.
CacheView check_cache(Checker& check, const Name& name, const PagedCache& cache, std::optional<CacheRole> role = {});

// Adds the page table to `view`, for logical indices.
void check_page_table(Checker& check, const Name& name, const PagedCache& cache, const BatchView& batch,
                      CacheView& view);

// For tensors with one column a channel.
Axis width_of(const PagedCache& cache, const CacheView& view);

void check_scale_rule(Checker& check, ScaleRule rule);

// That the options of a write suit the cache's format.
void check_write_options(Checker& check, const PagedCache& cache, const CacheView& view, ScaleRule rule, bool hadamard);

}  // namespace sparsemla::ops
