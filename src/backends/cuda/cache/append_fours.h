#pragma once

#include "backends/backend.h"

namespace sparsemla::gpu::rowwise {

// Pools of 4, gates of the keys' type, and rows that start at multiples of 16 bytes.
bool suits_append_fours(const AppendPooledProblem& problem);

Status append_fours(const AppendPooledProblem& problem, const Launch& launch);

}  // namespace sparsemla::gpu::rowwise
