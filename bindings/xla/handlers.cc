// What XLA calls to run an operation. The last result of each custom call is its workspace.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <cfenv>
#include <exception>
#include <memory>
#include <string>

#include "core/status_macros.h"
#include "definitions.h"
#include "xla/encoding.h"

namespace sparsemla::xla {
namespace {

namespace nb = nanobind;

// XLA's threads flush subnormal numbers to zero, and threads that the cpu back end starts would inherit that.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&previous_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&previous_); }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;

 private:
  std::fenv_t previous_{};
};

// XLA refuses a handler that claims a newer version than its own, and its older releases any other version. What the
// handlers use has had one layout since 0.1, whose releases do not pass `api` with this query.
void fill_in(XLA_FFI_Metadata& metadata, const XLA_FFI_Api* api, DeviceKind kind) {
  metadata.api_version = {
      .struct_size = XLA_FFI_Api_Version_STRUCT_SIZE,
      .major_version = XLA_FFI_API_MAJOR,
      .minor_version = api != nullptr ? std::min(api->api_version.minor_version, XLA_FFI_API_MINOR) : 1};
  metadata.traits = kind == DeviceKind::kCuda ? XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE : 0;
}

XLA_FFI_Error* to_error(const XLA_FFI_Api& api, const Status& status) {
  if (status.ok()) return nullptr;
  const std::string message = "sparsemla: " + status.message();
  XLA_FFI_Error_Create_Args error{.struct_size = XLA_FFI_Error_Create_Args_STRUCT_SIZE,
                                  .message = message.c_str(),
                                  .errc = status.code() == StatusCode::kDeviceError
                                              ? XLA_FFI_Error_Code_INTERNAL
                                              : XLA_FFI_Error_Code_INVALID_ARGUMENT};
  return api.XLA_FFI_Error_Create(&error);
}

template <class Args, auto kOperation>
Status run(const XLA_FFI_CallFrame& frame, Device device, void* stream) {
  Execution execution{.stream = stream};
  Args args;
  Decoder decoder(frame, device);
  decoder.read(execution.backend);
  decoder.read(args);
  decoder.expect_end();
  if constexpr (requires { args.mask_steps; }) args.set_mask(args.mask_steps);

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

XLA_FFI_Error* handle(const XLA_FFI_CallFrame& frame, DeviceKind kind, Run operation) {
  if (const auto* extension = frame.extension_start;
      extension != nullptr && extension->type == XLA_FFI_Extension_Metadata) {
    fill_in(*reinterpret_cast<const XLA_FFI_Metadata_Extension*>(extension)->metadata, frame.api, kind);
    return nullptr;
  }

  const XLA_FFI_Api& api = *frame.api;
  XLA_FFI_Stream_Get_Args stream{.struct_size = XLA_FFI_Stream_Get_Args_STRUCT_SIZE, .ctx = frame.ctx};
  XLA_FFI_DeviceOrdinal_Get_Args device{.struct_size = XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, .ctx = frame.ctx};
  if (kind == DeviceKind::kCuda) {
    if (XLA_FFI_Error* error = api.XLA_FFI_Stream_Get(&stream)) return error;
    if (XLA_FFI_Error* error = api.XLA_FFI_DeviceOrdinal_Get(&device)) return error;
  }
  try {
    const DefaultArithmetic arithmetic;
    return to_error(api, operation(frame, {kind, device.device_ordinal}, stream.stream));
  } catch (const std::exception& failure) {
    return to_error(api, {StatusCode::kDeviceError, failure.what()});
  }
}

template <DeviceKind kKind, Run kRun>
nb::capsule handler() {
  XLA_FFI_Handler* const function = [](XLA_FFI_CallFrame* frame) { return handle(*frame, kKind, kRun); };
  return {reinterpret_cast<void*>(function)};
}

template <class Args, Status (*kOperation)(const Args&, const Execution&), class Encoded = Args>
nb::dict by_platform() {
  nb::dict handlers;
  handlers["cpu"] = handler<DeviceKind::kCpu, run<Encoded, kOperation>>();
  handlers["CUDA"] = handler<DeviceKind::kCuda, run<Encoded, kOperation>>();
  return handlers;
}

nb::dict all_handlers() {
  nb::dict all;
  all["append"] = by_platform<AppendArgs, append>();
  all["append_pooled"] = by_platform<AppendPooledArgs, append_pooled>();
  all["attention"] = by_platform<AttentionArgs, attention, python::Masked<AttentionArgs>>();
  all["expand_pools"] = by_platform<ExpandPoolsArgs, expand_pools>();
  all["gather"] = by_platform<GatherArgs, gather>();
  all["index_scores"] = by_platform<IndexScoresArgs, index_scores, python::Masked<IndexScoresArgs>>();
  all["merge_attention"] = by_platform<MergeAttentionArgs, merge_attention>();
  all["merge_top_k"] = by_platform<MergeTopKArgs, merge_top_k>();
  all["quantize_index_queries"] = by_platform<QuantizeIndexQueriesArgs, quantize_index_queries>();
  all["sample"] = by_platform<SampleArgs, sample>();
  all["select"] = by_platform<SelectArgs, select, python::Masked<SelectArgs>>();
  all["top_k"] = by_platform<TopKArgs, top_k>();
  return all;
}

}  // namespace
}  // namespace sparsemla::xla

void sparsemla::python::define_xla_handlers(nanobind::module_& module) {
  module.def("xla_handlers", xla::all_handlers);
}
