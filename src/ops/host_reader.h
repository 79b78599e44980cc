#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/portable.h"
#include "ops/backends.h"
#include "ops/checker.h"

namespace sparsemla::ops {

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

  [[maybe_unused]] Checker& check_;
  [[maybe_unused]] void* stream_;
  const int32_t* values_;
  int32_t count_;
  Range held_;
  std::array<int32_t, kWindow> window_{};
};

}  // namespace sparsemla::ops
