#include "ops/backends.h"

#include <algorithm>

#include "core/status_macros.h"
#include "ops/message.h"

namespace sparsemla {
namespace ops {
namespace {

constexpr BackendSpec kBackends[] = {
    {
        .backend = Backend::kSm90,
        .name = "sm90",
        .device_kind = DeviceKind::kCuda,
        .least_capability = 90,
        .most_capability = 90,
#ifdef SPARSEMLA_WITH_SM90
        .kernels = gpu::sm90::kernels,
#endif
    },
    {
        .backend = Backend::kSm80,
        .name = "sm80",
        .device_kind = DeviceKind::kCuda,
        .least_capability = 80,
#ifdef SPARSEMLA_WITH_SM80
        .kernels = gpu::sm80::kernels,
#endif
    },
    {
        .backend = Backend::kCpu,
        .name = "cpu",
        .device_kind = DeviceKind::kCpu,
#ifdef SPARSEMLA_WITH_CPU
        .kernels = cpu::kernels,
#endif
    },
    {.backend = Backend::kReference,
     .name = "reference",
     .device_kind = DeviceKind::kCpu,
     .kernels = reference::kernels},
};
static_assert(std::size(kBackends) <= kMaxBackends);

const BackendSpec* find_spec(Backend backend) {
  const auto* spec = std::ranges::find(kBackends, backend, &BackendSpec::backend);
  return spec == std::end(kBackends) ? nullptr : spec;
}

// A CPU has 0.
Status find_capability(Device device, [[maybe_unused]] int& capability) {
  if (device.kind == DeviceKind::kCpu) return {};
#ifdef SPARSEMLA_WITH_CUDA
  SPARSEMLA_TRY(gpu::check_device(device.index));
  capability = gpu::device_info(device.index).compute_capability;
  return {};
#else
  return {StatusCode::kUnsupported, concatenate("this build has no CUDA back end for tensors on ", device)};
#endif
}

bool suits(const BackendSpec& spec, int capability) {
  return capability >= spec.least_capability && capability <= spec.most_capability;
}

template <class... Pieces>
Status refusal(const BackendSpec& spec, const Pieces&... pieces) {
  return {StatusCode::kUnsupported, concatenate("the ", spec.name, " back end ", pieces...)};
}

Status explain_refusal(const BackendSpec& spec, Device device, int capability) {
  if (suits(spec, capability)) return refusal(spec, "is not part of this build");
  return refusal(spec, "needs compute capability ", spec.least_capability / 10, ".", spec.least_capability % 10,
                 spec.most_capability > spec.least_capability ? " or later" : "", ", but ", device, " has ",
                 capability / 10, ".", capability % 10);
}

}  // namespace

std::span<const BackendSpec> known_backends() { return kBackends; }

constinit thread_local DryRun* current_dry_run = nullptr;

Backend owner_of(const KernelTable& table) {
  const auto owns = [&](const BackendSpec& spec) { return spec.kernels != nullptr && &spec.kernels() == &table; };
  return std::ranges::find_if(kBackends, owns)->backend;
}

Status choose_backend(Backend requested, Device device, BackendChoice& choice) {
  const BackendSpec* forced = find_spec(requested);
  if (forced == nullptr && requested != Backend::kAuto) {
    return {StatusCode::kInvalidArgument,
            concatenate("backend is ", static_cast<int>(requested), ", which names no back end")};
  }
  if (forced != nullptr && forced->device_kind != device.kind) {
    return device.kind == DeviceKind::kCpu
               ? refusal(*forced, "takes tensors on a CUDA device, but these are on the cpu")
               : refusal(*forced, "takes tensors on the cpu, but these are on ", device);
  }
  int capability = 0;
  SPARSEMLA_TRY(find_capability(device, capability));

  choice = {};
  size_t count = 0;
  const BackendSpec* last_asked = kBackends;
  for (const BackendSpec& spec : kBackends) {
    if (spec.device_kind != device.kind || (forced != nullptr && forced != &spec)) continue;
    last_asked = &spec;
    if (spec.kernels == nullptr || !suits(spec, capability)) continue;
    if (count == 0) choice.backend = spec.backend;
    choice.tables[count++] = &spec.kernels();
  }
  return count > 0 ? Status() : explain_refusal(*last_asked, device, capability);
}

}  // namespace ops

std::string_view backend_name(Backend backend) {
  if (const ops::BackendSpec* spec = ops::find_spec(backend)) return spec->name;
  return backend == Backend::kAuto ? "auto" : "unknown";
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
