#include "sparsemla/top_k.h"
#include "ops/dispatch.h"

namespace sparsemla {
namespace ops {
namespace {

constexpr DTypes kValueTypes{DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kInt32, DType::kInt64};
constexpr DTypes kIndexTypes{DType::kInt32, DType::kInt64};

bool describe(Checker& check, const TopKArgs& args, TopKProblem& problem) {
  Axis rows = Axis::rows();
  Axis columns = Axis::columns();
  problem.x = check.flat_input("x", args.x, kValueTypes, rows, columns).flat_rows();
  problem.rows = rows.size;
  problem.columns = columns.size;
  problem.k = check.parameter("k", args.k, 0, kMaxColumns);

  const auto optional_per_row = [&](const char* name, const Tensor& tensor) {
    return tensor.given() ? check.one_per_row(name, tensor, DType::kInt32, rows).pointer<const int32_t>() : nullptr;
  };
  problem.row_k = optional_per_row("row_k", args.row_k);
  problem.bounds = {optional_per_row("starts", args.starts), optional_per_row("ends", args.ends)};
  problem.largest = args.largest;
  problem.order = args.order;
  check.require(args.order == TopKOrder::kValue || args.order == TopKOrder::kIndex, "order is ",
                static_cast<int>(args.order), ", but must be value or index");

  problem.out_values = check.flat_output("out_values", args.out_values, args.x.dtype, args.x, problem.k).flat_rows();
  problem.out_indices = check.flat_output("out_indices", args.out_indices, kIndexTypes, args.x, problem.k).flat_rows();
  return problem.rows > 0 && problem.k > 0;
}

constexpr Operation kTopK("top_k", describe);

}  // namespace
}  // namespace ops

Status top_k(const TopKArgs& args, const Execution& execution) { return ops::kTopK.run(args, execution); }

Status workspace_size(const TopKArgs& args, Backend backend, size_t& bytes) {
  return ops::kTopK.workspace_size(args, backend, bytes);
}

}  // namespace sparsemla
