// Attention on Hopper: the short kernel where it applies, and otherwise those that the common schedule chooses from.
#pragma once

#include <cstddef>

#include "backends/backend.h"

namespace sparsemla::sm90 {

size_t attention_workspace_size(const AttentionProblem& problem, int device);
Status attention(const AttentionProblem& problem, const Launch& launch);

}  // namespace sparsemla::sm90
