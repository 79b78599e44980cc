#pragma once

#include "core/batch_view.h"
#include "ops/checker.h"
#include "sparsemla/batch.h"

namespace sparsemla::ops {

BatchView check_batch(Checker& check, const Batch& batch);

// For tensors with one entry a request.
inline Axis requests_of(const BatchView& batch) { return Axis::fixed("requests", batch.requests, "the batch"); }

}  // namespace sparsemla::ops
