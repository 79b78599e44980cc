// The distinct layouts of all attention formats. Each gets its own kernels, with no further list to keep.
#pragma once

#include "formats/formats.h"

namespace sparsemla::gpu::attention {

struct LayoutList {
  Layout items[sizeof(formats::kAll) / sizeof(FormatSpec) * FormatSpec::kMaxVariants]{};
  int count = 0;

  constexpr int find(const Layout& layout) const {
    int index = 0;
    while (index < count && items[index] != layout) ++index;
    return index;
  }
};

inline constexpr LayoutList kLayouts = [] {
  LayoutList list;
  for (const FormatSpec& format : formats::kAll) {
    for (const FormatVariant& variant : format.variants) {
      const bool wanted = format.role == CacheRole::kAttention && variant.row_bytes > 0;
      if (wanted && list.find(variant.layout) == list.count) list.items[list.count++] = variant.layout;
    }
  }
  return list;
}();

}  // namespace sparsemla::gpu::attention
