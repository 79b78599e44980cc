#pragma once

#include <optional>

#include "core/batch_view.h"
#include "formats/cache_view.h"
#include "ops/checker.h"
#include "sparsemla/cache.h"

namespace sparsemla::ops {

inline constexpr int kCacheAlignment = 4;
inline constexpr DTypes kOneByteTypes{DType::kUInt8, DType::kFloat8E4M3, DType::kBool};

// Null for a value outside the enumeration.
const FormatSpec* find_format(Format format);

// A cache whose slots can be addressed. With a `role`, its format must have that role.
CacheView check_cache(Checker& check, const Name& name, const PagedCache& cache, std::optional<CacheRole> role = {});

// That every slot fits in an int32. Returns ok().
bool check_slot_count(Checker& check, const Name& name, const Axis& pages, const Axis& page_size);

// Adds the page table to `view`, for logical indices.
void check_page_table(Checker& check, const Name& name, const PagedCache& cache, const BatchView& batch,
                      CacheView& view);

// For tensors with one column a channel.
Axis width_of(const PagedCache& cache, const CacheView& view);

void check_scale_rule(Checker& check, ScaleRule rule);

// That the options of a write suit the cache's format.
void check_write_options(Checker& check, const PagedCache& cache, const CacheView& view, ScaleRule rule, bool hadamard);

}  // namespace sparsemla::ops
