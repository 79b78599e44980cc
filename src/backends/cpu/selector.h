// Exact top-k of a row, behind top_k, select and sample.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/arena.h"
#include "backends/cpu/key_row.h"
#include "backends/cpu/simd/filter.h"

namespace sparsemla::cpu {

// The best keys of a row, in the order of their columns. The lowest column wins a tie, and neither NaN nor -inf counts.
template <class Key>
struct Chosen {
  Key* keys = nullptr;  // The start of the worker's memory, which has room for a key and a column for each.
  ColumnOf<Key>* columns = nullptr;
  int32_t count = 0;
};

// Scratch memory for choosing from `rows` rows of at most `columns` keys, at most `k` from each.
template <class Key>
class Selector {
 public:
  Selector(Arena& arena, int32_t rows, int32_t columns, int32_t k);

  // How many threads should take rows of their own. It is 1 where they had better share each row.
  int row_workers(int32_t rows) const;

  // `worker` is that of a parallel_for with row_workers(). The result lasts until that worker's next call.
  Chosen<Key> choose(const KeyRow<Key>& row, Range columns, int32_t k, int worker) const;

 private:
  int32_t capacity_;
  int32_t parts_;  // The most threads that one row can occupy.
  int workers_;
  Matrix<std::byte> memory_;
};

extern template class Selector<float>;
extern template class Selector<int64_t>;

}  // namespace sparsemla::cpu
