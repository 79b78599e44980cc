// Comparisons over arrays of keys, which are f32 or int64. NaN passes none of them.
#pragma once

#include <cstdint>
#include <type_traits>

namespace sparsemla::cpu {

// Outputs that are filled a vector at a time need this many entries beyond the last that is kept.
inline constexpr int kFilterSlack = 16;

// A column number as wide as its key, so that the two fill vectors alike.
template <class Key>
using ColumnOf = std::conditional_t<sizeof(Key) == 4, int32_t, int64_t>;

template <class Key>
struct KeyFilters {
  // maxima[i % groups] = max(maxima[i % groups], keys[i]). `groups` is a power of two from 64 up.
  // A few keys at the end may be left out.
  void (*fold_maxima)(const Key* keys, int count, int groups, Key* maxima);

  int64_t (*count_at_least)(const Key* keys, int64_t count, Key floor);

  // Copies out the keys that are at least `floor`, with their columns, and returns how many.
  int (*keep_at_least)(const Key* keys, int count, int32_t first_column, Key floor, Key* kept, ColumnOf<Key>* columns);

  // The position of the first key equal to `wanted`, or `count`.
  int (*find)(const Key* keys, int count, Key wanted);
};

// Those of the best target.
template <class Key>
const KeyFilters<Key>& key_filters();

template <>
const KeyFilters<float>& key_filters();
template <>
const KeyFilters<int64_t>& key_filters();

}  // namespace sparsemla::cpu
