#include "ops/batch_checks.h"

namespace sparsemla::ops {

BatchView check_batch(Checker& check, const Batch& batch) {
  Axis requests{"requests", kMaxRows};
  Axis offsets{"offsets"};
  BatchView view{.lengths_include_new = batch.lengths_include_new};
  check.require(batch.given(), "batch is required");
  view.row_offsets = check.input("batch.row_offsets", batch.row_offsets, DType::kInt32, {offsets}).pointer<int32_t>();
  view.cache_lengths =
      check.input("batch.cache_lengths", batch.cache_lengths, DType::kInt32, {requests}).pointer<int32_t>();
  check.require(offsets.size == requests.size + 1, "batch.row_offsets has ", Quantity{offsets.unit, offsets.size},
                ", but batch.cache_lengths has ", Quantity{requests.unit, requests.size}, " and so needs ",
                requests.size + 1);
  view.cache_starts = check.optional_ints("batch.cache_starts", batch.cache_starts, requests);
  view.requests = requests.size;
  return view;
}

}  // namespace sparsemla::ops
