// Finds a value that occurs twice, without allocating.
#pragma once

#include <algorithm>
#include <bitset>
#include <cstdint>
#include <optional>

namespace sparsemla::ops {

struct Repeat {
  int32_t place;  // Of an occurrence other than the first.
  int32_t value;
};

// `for_each(visit)` must call `visit(place, value)` for the same values each time. Negative ones are ignored.
// Each pass marks one range of values in a bitmap, and finds where the next range starts.
template <class ForEach>
std::optional<Repeat> find_repeat(const ForEach& for_each) {
  constexpr int64_t kRange = 1 << 18;
  std::optional<Repeat> repeat;
  for (int64_t low = 0; low <= INT32_MAX && !repeat;) {
    std::bitset<kRange> seen;
    int64_t next_low = INT64_MAX;
    for_each([&](int32_t place, int32_t value) {
      if (value >= low + kRange) {
        next_low = std::min<int64_t>(next_low, value);
      } else if (value >= low && !repeat) {
        if (seen[value - low]) repeat = {place, value};
        seen[value - low] = true;
      }
    });
    low = next_low;
  }
  return repeat;
}

}  // namespace sparsemla::ops
