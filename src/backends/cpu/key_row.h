// A row of any element type, read as keys of which the largest are the best.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/cpu/simd/convert.h"
#include "core/numbers.h"

namespace sparsemla::cpu {

// Rows are read in blocks of this many keys, which stay in the first cache.
inline constexpr int32_t kKeyBlock = 2048;

// Key is float for the floating types and int64_t for the integers.
template <class Key>
struct KeyRow {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  bool reversed = false;  // Whether the smallest values are the best.

  Key at(int32_t column) const {
    if constexpr (std::is_floating_point_v<Key>) {
      return oriented(load_float(data, dtype, column));
    } else {
      return oriented(dtype == DType::kInt64 ? static_cast<const int64_t*>(data)[column]
                                             : static_cast<const int32_t*>(data)[column]);
    }
  }

  // Calls use(keys, count, first_column) for each block of `columns`, in order.
  template <class Use>
  void for_each_block(Range columns, const Use& use) const {
    alignas(64) Key buffer[kKeyBlock];
    for (int32_t first = columns.begin; first < columns.end; first += kKeyBlock) {
      const int32_t count = std::min(kKeyBlock, columns.end - first);
      use(read(first, count, buffer), count, first);
    }
  }

 private:
  static Key reverse(Key key) {
    if constexpr (std::is_floating_point_v<Key>) {
      return -key;
    } else {
      return ~key;
    }
  }

  Key oriented(Key key) const { return reversed ? reverse(key) : key; }

  const Key* read(int32_t first, int32_t count, Key* buffer) const {
    const void* from = static_cast<const std::byte*>(data) + int64_t{first} * size_of(dtype);
    const Key* keys = buffer;
    if (size_of(dtype) == sizeof(Key)) {
      keys = static_cast<const Key*>(from);
    } else if constexpr (std::is_floating_point_v<Key>) {
      widen(from, dtype, count, buffer);
    } else {
      std::copy_n(static_cast<const int32_t*>(from), count, buffer);
    }
    if (!reversed) return keys;
    std::transform(keys, keys + count, buffer, reverse);
    return buffer;
  }
};

// Part `part` of `columns` cut into at most `parts` runs of whole blocks. It may be empty.
inline Range part_of(Range columns, int32_t parts, int64_t part) {
  const int32_t size = round_up(ceil_div(columns.size(), parts), kKeyBlock);
  const auto begin = static_cast<int32_t>(std::min<int64_t>(columns.begin + part * size, columns.end));
  return {begin, std::min(begin + size, columns.end)};
}

}  // namespace sparsemla::cpu
