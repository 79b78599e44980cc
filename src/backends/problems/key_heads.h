// A cache with several key heads and values of their own. Each head's keys, and its values, are an ordinary CacheView.
#pragma once

#include <cstdint>

#include "core/views.h"
#include "formats/cache_view.h"

namespace sparsemla {

inline constexpr int32_t kMaxKeyHeads = 128;

inline constexpr HeadShape kKeyHeadShapes[] = {{64, 64}, {96, 96}, {128, 128}, {192, 128}, {192, 192}, {256, 256}};

// The factor of an fp8 cache's elements.
struct HeadScale {
  float shared = 1.0F;
  const float* per_head = nullptr;  // Optional, in place of `shared`.

  SPARSEMLA_PORTABLE float of(int32_t head) const { return per_head != nullptr ? per_head[head] : shared; }
};

// Goes with a CacheView of the first head's keys, whose layout's `value_width` is that of `values`.
struct KeyHeadsView {
  int32_t count = 0;       // 0 for a latent cache.
  int64_t key_stride = 0;  // In bytes, from one head's key to the next one's.
  AnyRows values;          // [pages, page_size, count, value width]
  HeadScale key_scale;
  HeadScale value_scale;

  SPARSEMLA_PORTABLE bool given() const { return count > 0; }

  // A latent cache is its own only head.
  SPARSEMLA_PORTABLE CacheView keys_of(CacheView cache, int32_t head) const {
    if (!given()) return cache;
    cache.data += head * key_stride;
    cache.whole_cache_scale = key_scale.of(head);
    return cache;
  }

  // Not for a latent cache.
  SPARSEMLA_PORTABLE CacheView values_of(CacheView cache, int32_t head) const {
    Layout& layout = cache.layout;
    if (layout.quantized.channels > 0) {
      layout.quantized.channels = layout.scales.group_channels = layout.value_width;
    } else {
      layout.plain.channels = layout.value_width;
    }
    cache.data = values.row(0, 0, head);
    cache.page_stride = values.strides[0];
    cache.row_stride = values.strides[1];
    cache.whole_cache_scale = value_scale.of(head);
    return cache;
  }
};

}  // namespace sparsemla
