#include "backends/interruption.h"

#include <ctime>

namespace sparsemla {
namespace {

// The time of the kernel's last tick, which is several times quicker to read than steady_clock.
std::chrono::nanoseconds coarse_time() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

constinit thread_local InterruptScope* InterruptScope::current_ = nullptr;

void InterruptScope::check_if_due() {
  if (due_.count() != 0) {
    if (coarse_time() < due_) return;
    run_(check_);
  }
  due_ = coarse_time() + kInterval;
}

}  // namespace sparsemla
