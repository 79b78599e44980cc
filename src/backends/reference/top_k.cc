#include <type_traits>

#include "backends/interruption.h"
#include "backends/reference/candidates.h"
#include "backends/reference/kernels.h"

namespace sparsemla::reference {
namespace {

bool is_integer(DType dtype) { return dtype == DType::kInt32 || dtype == DType::kInt64; }

template <class Value>
Value load_value(const void* data, DType dtype, int32_t index) {
  if constexpr (std::is_floating_point_v<Value>) {
    return load_float(data, dtype, index);
  } else {
    return dtype == DType::kInt64 ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }
}

void store_value(void* data, DType dtype, int32_t index, float value) { store_float(data, dtype, index, value); }

// An int32 saturates, which turns the limits of int64 into its own.
void store_value(void* data, DType dtype, int32_t index, int64_t value) {
  if (dtype == DType::kInt64) {
    static_cast<int64_t*>(data)[index] = value;
  } else {
    static_cast<int32_t*>(data)[index] = static_cast<int32_t>(clamp_to<int64_t>(value, INT32_MIN, INT32_MAX));
  }
}

template <class Value>
void top_k_row(const TopKProblem& problem, int32_t row, Value padding, std::byte* workspace) {
  Candidates<Value> candidates(workspace, problem.largest);
  const Range columns = problem.bounds.of(row, problem.columns);
  const std::byte* x = problem.x.row(row);
  for (int32_t column = columns.begin; column < columns.end; ++column) {
    candidates.offer(load_value<Value>(x, problem.x.dtype, column), column);
  }
  const int32_t wanted = problem.wanted(row);
  const auto chosen = problem.order == TopKOrder::kValue ? candidates.best(wanted) : candidates.best_by_index(wanted);
  for (int32_t place = 0; place < problem.k; ++place) {
    const bool used = place < std::ssize(chosen);
    store_value(problem.out_values.row(row), problem.x.dtype, place, used ? chosen[place].value : padding);
    store_value(problem.out_indices.row(row), problem.out_indices.dtype, place,
                int64_t{used ? chosen[place].index : -1});
  }
}

}  // namespace

size_t top_k_workspace(const TopKProblem& problem, int /*device*/) {
  return is_integer(problem.x.dtype) ? Candidates<int64_t>::bytes_for(problem.columns)
                                     : Candidates<float>::bytes_for(problem.columns);
}

Status top_k(const TopKProblem& problem, const Launch& launch) {
  for (int32_t row = 0; row < problem.rows; ++row) {
    InterruptScope::poll();
    if (is_integer(problem.x.dtype)) {
      top_k_row<int64_t>(problem, row, problem.largest ? INT64_MIN : INT64_MAX, launch.workspace);
    } else {
      top_k_row<float>(problem, row, problem.largest ? -kInfinity : kInfinity, launch.workspace);
    }
  }
  return {};
}

}  // namespace sparsemla::reference
