#pragma once

#include "backends/cuda/attention/variant.h"

namespace sparsemla::gpu::sm90 {

struct AttentionTraits;

// The wide kernel for a layout of plain rows.
gpu::attention::Variant wide_attention_variant(int layout_index);

inline gpu::attention::Variants attention_variants(int layout_index) {
  gpu::attention::Variants variants = gpu::attention::find_variants<AttentionTraits>(layout_index);
  if (variants.back().q_rows == 0) variants.back() = wide_attention_variant(layout_index);
  return variants;
}

}  // namespace sparsemla::gpu::sm90
