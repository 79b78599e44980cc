#include <algorithm>
#include <cstring>
#include <new>

#include "backends/cpu/arena.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/selector.h"
#include "backends/cpu/threads.h"

namespace sparsemla::cpu {
namespace {

// One row of int32 or int64 output.
struct IntegerRow {
  void* data;
  DType dtype;

  int32_t column(int32_t place) const { return static_cast<int32_t>(KeyRow<int64_t>{data, dtype}.at(place)); }

  void set(int32_t place, int64_t value) const {
    if (dtype == DType::kInt64) {
      static_cast<int64_t*>(data)[place] = value;
    } else {
      static_cast<int32_t*>(data)[place] = static_cast<int32_t>(value);
    }
  }
};

void store_padding(void* values, DType dtype, int32_t place, bool largest) {
  switch (dtype) {
    case DType::kInt32: IntegerRow{values, dtype}.set(place, largest ? INT32_MIN : INT32_MAX); break;
    case DType::kInt64: IntegerRow{values, dtype}.set(place, largest ? INT64_MIN : INT64_MAX); break;
    default: store_float(values, dtype, place, largest ? -kInfinity : kInfinity);
  }
}

// Puts the chosen columns, which `indices` holds too, best first. It sorts in the memory that they came in.
template <class Key>
void order_by_value(const KeyRow<Key>& x, const Chosen<Key>& chosen, const IntegerRow& indices) {
  struct Ranked {
    Key key;
    ColumnOf<Key> column;
  };
  auto* ranked = reinterpret_cast<Ranked*>(chosen.keys);
  for (int32_t place = 0; place < chosen.count; ++place) {
    const int32_t column = indices.column(place);
    new (ranked + place) Ranked{x.at(column), column};
  }
  std::sort(ranked, ranked + chosen.count,
            [](const Ranked& a, const Ranked& b) { return a.key == b.key ? a.column < b.column : a.key > b.key; });
  for (int32_t place = 0; place < chosen.count; ++place) indices.set(place, ranked[place].column);
}

template <class Key>
class TopK {
 public:
  TopK(const TopKProblem& problem, Arena& arena)
      : problem_(problem), selector_(arena, problem.rows, problem.columns, problem.k) {}

  void run() const {
    const int workers = selector_.row_workers(problem_.rows);
    parallel_for(problem_.rows, workers, [&](int64_t row, int worker) { run_row(static_cast<int32_t>(row), worker); });
  }

 private:
  void run_row(int32_t row, int worker) const {
    const std::byte* input = problem_.x.row(row);
    const KeyRow<Key> x{input, problem_.x.dtype, !problem_.largest};
    const Chosen<Key> chosen =
        selector_.choose(x, problem_.bounds.of(row, problem_.columns), problem_.wanted(row), worker);

    const IntegerRow indices{problem_.out_indices.row(row), problem_.out_indices.dtype};
    for (int32_t place = 0; place < problem_.k; ++place) {
      indices.set(place, place < chosen.count ? chosen.columns[place] : -1);
    }
    if (problem_.order == TopKOrder::kValue) order_by_value(x, chosen, indices);

    std::byte* values = problem_.out_values.row(row);
    const int64_t size = size_of(x.dtype);
    for (int32_t place = 0; place < chosen.count; ++place) {
      std::memcpy(values + place * size, input + indices.column(place) * size, size);
    }
    for (int32_t place = chosen.count; place < problem_.k; ++place) {
      store_padding(values, x.dtype, place, problem_.largest);
    }
  }

  const TopKProblem& problem_;
  Selector<Key> selector_;
};

Kernel<TopKProblem> kernel_for(const TopKProblem& problem) {
  const bool integers = problem.x.dtype == DType::kInt32 || problem.x.dtype == DType::kInt64;
  return integers ? kernel_of<TopK<int64_t>, TopKProblem>() : kernel_of<TopK<float>, TopKProblem>();
}

size_t workspace_size(const TopKProblem& problem, int device) {
  return kernel_for(problem).workspace_size(problem, device);
}

Status run(const TopKProblem& problem, const Launch& launch) { return kernel_for(problem).run(problem, launch); }

}  // namespace

Kernel<TopKProblem> top_k_kernel() { return {.workspace_size = workspace_size, .run = run}; }

}  // namespace sparsemla::cpu
