#include <algorithm>
#include <array>

#include "ops/backends.h"
#include "ops/batch_checks.h"
#include "ops/cache_checks.h"
#include "sparsemla/cache.h"

namespace sparsemla {
namespace ops {
namespace {

// Reads an int32 array on any device through a window of fixed size, so that nothing is allocated.
class HostReader {
 public:
  HostReader(Checker& check, void* stream, const int32_t* values, int32_t count)
      : check_(check), stream_(stream), values_(values), count_(count) {}

  int32_t at(int32_t index) {
    if (!held_.contains(index)) {
      held_ = {index, std::min(count_, index + kWindow)};
      fetch();
    }
    return window_[index - held_.begin];
  }

 private:
  static constexpr int32_t kWindow = 2048;

  void fetch() {
    const int32_t* source = values_ + held_.begin;
#ifdef SPARSEMLA_WITH_CUDA
    if (check_.device().kind == DeviceKind::kCuda) {
      check_.adopt(gpu::copy_to_host(window_.data(), source, held_.size() * sizeof(int32_t), stream_));
      return;
    }
#endif
    std::copy_n(source, held_.size(), window_.begin());
  }

  Checker& check_;
  [[maybe_unused]] void* stream_;
  const int32_t* values_;
  int32_t count_;
  Range held_;
  std::array<int32_t, kWindow> window_{};
};

// Columns past the request's end are never read, so they may hold anything.
void check_pages(Checker& check, void* stream, const CacheView& cache, int32_t request, int32_t entries) {
  const int32_t used = ceil_div(entries, cache.page_size.value());
  HostReader pages(check, stream, cache.page_table + request * cache.table_stride, used);
  for (int32_t column = 0; column < used && check.ok(); ++column) {
    const int32_t page = pages.at(column);
    check.require(page >= -1 && page < cache.pages, "cache.page_table[", request, ", ", column, "] is ", page,
                  ", but the cache has ", Quantity{"pages", cache.pages}, " and only -1 marks a hole");
  }
}

void check_values(Checker& check, void* stream, const BatchView& batch, const CacheView& cache, int32_t kpool) {
  HostReader offsets(check, stream, batch.row_offsets, batch.requests + 1);
  HostReader lengths(check, stream, batch.cache_lengths, batch.requests);
  check.require(offsets.at(0) >= 0, "batch.row_offsets[0] is ", offsets.at(0), ", but must not be negative");
  for (int32_t request = 0; request < batch.requests && check.ok(); ++request) {
    const int32_t first_row = offsets.at(request);
    const int32_t end_row = offsets.at(request + 1);
    check.require(end_row >= first_row, "batch.row_offsets[", request + 1, "] is ", end_row,
                  ", but offsets must ascend and the one before is ", first_row);
    const int32_t length = lengths.at(request);
    if (length < 0) continue;  // The request is padding.
    const int64_t entries = (length + (batch.lengths_include_new ? 0 : int64_t{end_row} - first_row)) / kpool;
    if (check.require(entries <= cache.capacity(), "batch.cache_lengths[", request, "] is ", length,
                      ", so the request needs ", entries, " entries, but the capacity of cache.page_table is ",
                      cache.capacity())) {
      check_pages(check, stream, cache, request, static_cast<int32_t>(entries));
    }
  }
}

}  // namespace
}  // namespace ops

Status validate(const Batch& batch, const PagedCache& cache, int kpool, const Execution& execution) {
  ops::Checker check("validate", ops::Purpose::kRun);
  const BatchView batch_view = ops::check_batch(check, batch);
  CacheView cache_view = ops::check_cache(check, "cache", cache);
  ops::check_page_table(check, "cache", cache, batch_view, cache_view);
  check.parameter("kpool", kpool, 1, kMaxPool);
  if (!check.ok() || !check.adopt(check_backend(execution.backend, check.device()))) return check.status();
  return ops::on_device(check.device(), [&] {
    ops::check_values(check, execution.stream, batch_view, cache_view, kpool);
    return check.status();
  });
}

Status validate(const Batch& batch, const PagedCache& cache, const Execution& execution) {
  return validate(batch, cache, 1, execution);
}

}  // namespace sparsemla
