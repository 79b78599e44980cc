#pragma once

#include <cstdint>

#include "core/portable.h"

namespace sparsemla {

// The channels of one attention head. The value is the start of the key, and the rest of the key is its rotary part.
struct HeadShape {
  int32_t key_width = 0;    // Also of a query.
  int32_t value_width = 0;  // Also of a result.

  SPARSEMLA_PORTABLE constexpr int32_t rope_width() const { return key_width - value_width; }
  constexpr bool operator==(const HeadShape&) const = default;
};

// Multi-head latent attention, with DeepSeek-V3's separate rotary part and without one.
inline constexpr HeadShape kMlaHead{.key_width = 576, .value_width = 512};
inline constexpr HeadShape kMlaNopeHead{.key_width = 512, .value_width = 512};

}  // namespace sparsemla
