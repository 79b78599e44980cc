#include "ops/backends.h"

#include "core/status_macros.h"
#include "ops/message.h"

#ifdef SPARSEMLA_WITH_CUDA
#include "backends/cuda/cache/kernels.h"
#endif

namespace sparsemla {
namespace ops {
namespace {

template <class... Pieces>
Status refusal(Backend backend, const Pieces&... pieces) {
  return {StatusCode::kUnsupported, concatenate("the ", backend_name(backend), " back end ", pieces...)};
}

Status choose_for_host(Backend requested, BackendChoice& choice) {
  choice = {Backend::kReference, {&reference::kernels()}};
  if (requested == Backend::kReference) return {};
#ifdef SPARSEMLA_WITH_CPU
  choice = {Backend::kCpu, {&cpu::kernels()}};
#else
  if (requested == Backend::kCpu) return refusal(requested, "is not part of this build");
#endif
  return {};
}

#ifdef SPARSEMLA_WITH_CUDA
Status choose_for_gpu(Backend requested, Device device, BackendChoice& choice) {
  SPARSEMLA_TRY(gpu::check_device(device.index));
  const int capability = gpu::device_info(device.index).compute_capability;
  const bool hopper = requested == Backend::kSm90 || (requested == Backend::kAuto && capability == 90);
  if (hopper) {
    choice = {Backend::kSm90,
              {&sm90::kernels(), &gpu::rowwise::kernels(), requested == Backend::kAuto ? &sm80::kernels() : nullptr}};
  } else {
    choice = {Backend::kSm80, {&sm80::kernels(), &gpu::rowwise::kernels()}};
  }
  if (hopper ? capability == 90 : capability >= 80) return {};
  return refusal(choice.backend, "needs compute capability ", hopper ? "9.0" : "8.0 or later", ", but ", device,
                 " has ", capability / 10, ".", capability % 10);
}
#else
Status choose_for_gpu(Backend /*requested*/, Device device, BackendChoice& /*choice*/) {
  return {StatusCode::kUnsupported, concatenate("this build has no CUDA back end for tensors on ", device)};
}
#endif

}  // namespace

Status choose_backend(Backend requested, Device device, BackendChoice& choice) {
  const bool on_host = device.kind == DeviceKind::kCpu;
  switch (requested) {
    case Backend::kAuto: break;
    case Backend::kReference:
    case Backend::kCpu:
      if (!on_host) return refusal(requested, "takes tensors on the cpu, but these are on ", device);
      break;
    case Backend::kSm80:
    case Backend::kSm90:
      if (on_host) return refusal(requested, "takes tensors on a CUDA device, but these are on the cpu");
      break;
    default:
      return {StatusCode::kInvalidArgument,
              concatenate("backend is ", static_cast<int>(requested), ", which names no back end")};
  }
  return on_host ? choose_for_host(requested, choice) : choose_for_gpu(requested, device, choice);
}

}  // namespace ops

std::string_view backend_name(Backend backend) {
  switch (backend) {
    case Backend::kAuto: return "auto";
    case Backend::kReference: return "reference";
    case Backend::kCpu: return "cpu";
    case Backend::kSm80: return "sm80";
    case Backend::kSm90: return "sm90";
  }
  return "unknown";
}

Status check_backend(Backend backend, Device device) {
  ops::BackendChoice choice;
  return ops::choose_backend(backend, device, choice);
}

#ifndef SPARSEMLA_WITH_CPU
void set_cpu_threads(int /*threads*/) {}
int cpu_threads() { return 1; }
#endif

}  // namespace sparsemla
