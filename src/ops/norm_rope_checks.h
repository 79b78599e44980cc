#pragma once

#include "backends/problems/norm_rope.h"
#include "ops/checker.h"
#include "sparsemla/norm_rope.h"

namespace sparsemla::ops {

// An optional int32 or int64 vector.
IndexVector check_index_vector(Checker& check, const Name& name, const Tensor& tensor, Axis& rows);

// For rows of `width` channels. Either may be left out.
NormRopeView check_norm_rope(Checker& check, const Norm& norm, const Rotation& rotation, const Batch& batch, Axis& rows,
                             int32_t width);

// For an operation that takes nothing but positions from its batch. The view is left out unless the rotation needs it.
BatchView check_batch_of_rotation(Checker& check, const Batch& batch, const RotationView& rotation);

}  // namespace sparsemla::ops
