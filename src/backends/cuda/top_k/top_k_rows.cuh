// One row of top_k's input and output.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/primitives/order_keys.cuh"
#include "backends/cuda/top_k/items.cuh"

namespace sparsemla::gpu::top_k {

template <class T>
inline constexpr int kLoadColumns = 16 / sizeof(T);

// A row of the input with its columns renumbered, so that groups are aligned in memory.
template <class T>
struct ShiftedRow {
  Row<T> row;
  int32_t shift;

  __device__ ShiftedRow(const TopKProblem& problem, int32_t index) {
    const T* data = reinterpret_cast<const T*>(problem.x.row(index));
    const Range columns = problem.bounds.of(index, problem.columns);
    shift = static_cast<int32_t>(reinterpret_cast<uintptr_t>(data) / sizeof(T) % kGroupColumns);
    row = {data - shift, {columns.begin + shift, columns.end + shift}};
  }
};

template <class T>
struct alignas(8) TopKResult {
  T value;
  int32_t column;
};

template <class T>
class TopKOutput {
 public:
  using Key = typename Order<T>::Key;

  __device__ TopKOutput(const FlatRows& values, const FlatRows& indices, int32_t row, bool largest)
      : order_(largest),
        values_(reinterpret_cast<T*>(values.row(row))),
        indices_(indices.row(row)),
        wide_indices_(indices.dtype == DType::kInt64) {}

  __device__ TopKOutput(const TopKProblem& problem, int32_t row)
      : TopKOutput(problem.out_values, problem.out_indices, row, problem.largest) {}

  __device__ TopKOutput starting_at(uint32_t position) const {
    TopKOutput rest = *this;
    rest.values_ += position;
    rest.indices_ += position * (wide_indices_ ? sizeof(int64_t) : sizeof(int32_t));
    return rest;
  }

  __device__ TopKResult<T> load(uint32_t position) const {
    return {values_[position], reinterpret_cast<const int32_t*>(indices_)[wide_indices_ ? 2 * position : position]};
  }

  __device__ void store(uint32_t position, const TopKResult<T>& result) const {
    values_[position] = result.value;
    if (wide_indices_) {
      reinterpret_cast<int64_t*>(indices_)[position] = result.column;
    } else {
      reinterpret_cast<int32_t*>(indices_)[position] = result.column;
    }
  }

  // For all threads of a CTA.
  __device__ void pad(uint32_t count, uint32_t k) const {
#pragma unroll 1
    for (uint32_t position = count + threadIdx.x; position < k; position += blockDim.x)
      store(position, {order_.worst(), -1});
  }

  __device__ Key key(const TopKResult<T>& result) const { return order_.key(result.value); }
  __device__ Key key_at(uint32_t position) const { return order_.key(values_[position]); }

 private:
  Order<T> order_;
  T* values_;
  std::byte* indices_;
  bool wide_indices_;
};

}  // namespace sparsemla::gpu::top_k
