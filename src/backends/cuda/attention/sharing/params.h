// What the kernels that prepare sparse prefill for the wide kernel tell each other. See docs/kernels/attention.md.
#pragma once

#include <cstdint>

#include "backends/problems/attention.h"

namespace sparsemla::gpu::attention {

// An entry of a union has a logical index in its low bits, and above them a bit for each token that lists it.
inline constexpr int kUnionIndexBits = 24;

// A token group, under the number of its first row. Its union lies in the room of its rows' lists.
struct SharingGroup {
  Token token;
  int32_t tokens = 0;
  int32_t union_length = 0;
  int32_t first_slot = 0;  // Where the request's dequantised keys start.
};

// What dividing the work needs of each row.
struct alignas(16) SharingRow {
  int32_t request = -1;  // Negative unless its group's union was written.
  int32_t tokens = 0;    // 0 unless the row is its group's first.
  int32_t saving = 0;    // There, the microseconds that the group saves in the wide kernel.
  int32_t length = 0;    // Of the row's own list.
};

// A request's keys in the bf16 copy of an FP8 cache.
struct alignas(16) CopiedRequest {
  int32_t saving = 0;
  int32_t first_slot = 0;
  int32_t slots = 0;
  int32_t spoiled = 0;  // Whether a page is missing, or a value is no bf16.
};

// The cost model of one kernel, in microseconds.
struct ItemCost {
  float item = 0.0F;
  float key = 0.0F;

  SPARSEMLA_PORTABLE float of(int32_t items, int32_t keys) const {
    return item * static_cast<float>(items) + key * static_cast<float>(keys);
  }
};

struct SharingParams {
  AttentionProblem problem;
  Range rows;
  int32_t group_tokens = 1;
  Matrix<int32_t> unions;  // These three are addressed by the rows' own numbers.
  SharingGroup* groups = nullptr;
  SharingRow* sharing_rows = nullptr;
  ItemCost wide_cost;
  ItemCost apart_cost;  // Of a token that the wide kernel does not take.

  // For FP8 caches alone.
  CopiedRequest* copied = nullptr;
  CacheView copy;
  float copy_cost = 0.0F;  // Of one key.

  SPARSEMLA_PORTABLE bool dequantizes() const { return copied != nullptr; }
};

}  // namespace sparsemla::gpu::attention
