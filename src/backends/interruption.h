// Lets the caller of a CPU back end stop a long call. Kernels poll between pieces of work, and stop by unwinding.
#pragma once

#include <chrono>
#include <cstdint>

namespace sparsemla {

// While one exists, its thread's polls run `check` about once in kInterval, and never in a shorter call. To stop the
// call, `check` throws. It may also make calls of its own.
class InterruptScope {
 public:
  static constexpr std::chrono::milliseconds kInterval{100};

  template <class Check>
  explicit InterruptScope(const Check* check)
      : run_([](const void* erased) { (*static_cast<const Check*>(erased))(); }), check_(check) {
    current_ = this;
  }
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope() { current_ = outer_; }

  static void poll() {
    if (current_ != nullptr) current_->check_if_due();
  }

  // For a loop whose steps are too short to poll at each.
  static void poll_at(int64_t step) {
    constexpr int64_t kSteps = 256;
    if (step % kSteps == 0) poll();
  }

 private:
  void check_if_due();

  static constinit thread_local InterruptScope* current_;

  void (*run_)(const void*);
  const void* check_;
  InterruptScope* outer_ = current_;
  std::chrono::nanoseconds due_{};  // Set by the first poll.
};

}  // namespace sparsemla
