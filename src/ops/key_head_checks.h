// The checks of caches with several key heads.
#pragma once

#include <optional>

#include "backends/problems/key_heads.h"
#include "ops/checker.h"
#include "sparsemla/cache.h"

namespace sparsemla::ops {

// Like check_cache, for an operation that reads or writes each key head. `heads` stays empty for a latent cache.
CacheView check_cache_with_heads(Checker& check, const Name& name, const PagedCache& cache, KeyHeadsView& heads,
                                 std::optional<CacheRole> role = {});

// That a cache without `values` has none of the members that go with them.
void check_latent_members(Checker& check, const Name& name, const PagedCache& cache);

// For tensors with an axis of key heads. A latent cache has one.
Axis key_heads_of(const Name& cache, const KeyHeadsView& heads);

// For tensors with one column for each channel of a value.
Axis value_width_of(const CacheView& view);

// What check_write_options is to a latent cache.
void check_write_with_heads(Checker& check, const PagedCache& cache, ScaleRule rule, bool hadamard);

}  // namespace sparsemla::ops
