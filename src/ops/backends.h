// Which back ends there are, and which of them serve a call.
#pragma once

#include <array>
#include <climits>
#include <span>
#include <string_view>

#include "backends/backend.h"
#include "sparsemla/execution.h"

#ifdef SPARSEMLA_WITH_CUDA
#include "backends/cuda/runtime/device.h"
#endif

namespace sparsemla::ops {

struct BackendSpec {
  Backend backend;
  std::string_view name;
  DeviceKind device_kind;
  int least_capability = 0;  // Compute capabilities, with 90 for 9.0.
  int most_capability = INT_MAX;
  const KernelTable& (*kernels)() = nullptr;  // Null if the build leaves it out.
};

// In the order in which Backend::kAuto asks them.
std::span<const BackendSpec> known_backends();

inline constexpr size_t kMaxBackends = 8;

struct BackendChoice {
  Backend backend = Backend::kReference;                  // Never kAuto.
  std::array<const KernelTable*, kMaxBackends> tables{};  // To be asked in order; unused ones are null.
};

Status choose_backend(Backend requested, Device device, BackendChoice& choice);

// The back end that offers one of a choice's tables.
Backend owner_of(const KernelTable& table);

// What a call would take and need.
struct DryRun {
  Backend backend = Backend::kAuto;
  size_t workspace_bytes = 0;
};

// While it is set, this thread's operations fill it in instead of running. `validate` has no kernel, and ignores it.
extern constinit thread_local DryRun* current_dry_run;

// Checks and plans a call of any operation, from its shapes alone.
template <class Args>
Status dry_run(Status (*operation)(const Args&, const Execution&), const Args& args, Backend requested, DryRun& found) {
  struct Scope {
    explicit Scope(DryRun& found) { current_dry_run = &found; }
    ~Scope() { current_dry_run = nullptr; }
  } const scope(found);
  return operation(args, {.backend = requested});
}

// Returns what `work` returns, having run it with `device` current.
template <class Work>
Status on_device([[maybe_unused]] Device device, const Work& work) {
#ifdef SPARSEMLA_WITH_CUDA
  if (device.kind == DeviceKind::kCuda) {
    const gpu::DeviceScope scope(device.index);
    return work();
  }
#endif
  return work();
}

}  // namespace sparsemla::ops
