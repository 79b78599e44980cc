// What XLA calls to run an operation. The last result of each custom call is its workspace.
#pragma once

#include <xla/ffi/api/c_api.h>

#include <cstddef>
#include <memory>

#include "core/status_macros.h"
#include "sparsemla/sparsemla.h"
#include "xla/encoding.h"

namespace sparsemla::xla {

template <class Args, auto kOperation>
Status run(const XLA_FFI_CallFrame& frame, Device device, void* stream) {
  Execution execution{.stream = stream};
  Args args;
  Decoder decoder(frame, device);
  decoder.read(execution.backend);
  decoder.read(args);
  decoder.expect_end();

  // On the host the size depends on the number of cores, so it is not fixed in a program that may be cached.
  std::unique_ptr<std::byte[]> on_host;
  if (device.kind == DeviceKind::kCuda) {
    const auto& workspace = *static_cast<const XLA_FFI_Buffer*>(frame.rets.rets[frame.rets.size - 1]);
    execution.workspace = workspace.data;
    execution.workspace_bytes = workspace.rank == 1 ? workspace.dims[0] : 0;
  } else if constexpr (requires { workspace_size(args, execution.backend, execution.workspace_bytes); }) {
    SPARSEMLA_TRY(workspace_size(args, execution.backend, execution.workspace_bytes));
    on_host = std::make_unique_for_overwrite<std::byte[]>(execution.workspace_bytes);
    execution.workspace = on_host.get();
  }
  return kOperation(args, execution);
}

using Run = Status (*)(const XLA_FFI_CallFrame&, Device, void* stream);

XLA_FFI_Error* handle(const XLA_FFI_CallFrame& frame, DeviceKind kind, Run operation);

template <class Args, auto kOperation, DeviceKind kKind>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  return handle(*frame, kKind, run<Args, kOperation>);
}

}  // namespace sparsemla::xla
