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

// XLA refuses a handler that claims a newer version than its own, and its older releases any other version.
// Those of the first version do not pass `api` with this query.
void answer(const abi::MetadataQuery& query, const abi::Api* api, DeviceKind kind) {
  const int minor = api != nullptr ? std::min(api->version.minor, abi::kNewestMinorVersion) : 1;
  query.answer->version = {{sizeof(abi::Version)}, abi::kMajorVersion, minor};
  query.answer->traits = kind == DeviceKind::kCuda ? abi::kCapturable : 0;
}

abi::Error* to_error(const abi::Api& api, const Status& status) {
  if (status.ok()) return nullptr;
  const std::string message = "sparsemla: " + status.message();
  const int code = status.code() == StatusCode::kDeviceError ? abi::kInternalFailure : abi::kInvalidArgument;
  abi::ErrorRequest request{.message = message.c_str(), .code = code};
  return api.make_error(&request);
}

template <class Args, auto kOperation>
Status run(const abi::Frame& frame, Device device, void* stream) {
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
    const abi::Buffer& workspace = *frame.results.entries[frame.results.count - 1];
    execution.workspace = workspace.data;
    execution.workspace_bytes = workspace.rank == 1 ? workspace.shape[0] : 0;
  } else if constexpr (requires { workspace_size(args, execution.backend, execution.workspace_bytes); }) {
    SPARSEMLA_TRY(workspace_size(args, execution.backend, execution.workspace_bytes));
    on_host = std::make_unique_for_overwrite<std::byte[]>(execution.workspace_bytes);
    execution.workspace = on_host.get();
  }
  return kOperation(args, execution);
}

using Run = Status (*)(const abi::Frame&, Device, void* stream);

abi::Error* handle(const abi::Frame& frame, DeviceKind kind, Run operation) {
  if (const abi::Extension* extension = frame.header.extension; extension && extension->kind == abi::kMetadataQuery) {
    answer(*reinterpret_cast<const abi::MetadataQuery*>(extension), frame.api, kind);
    return nullptr;
  }

  const abi::Api& api = *frame.api;
  abi::Question<void*> stream{.context = frame.context};
  abi::Question<int32_t> device_index{.context = frame.context};
  if (kind == DeviceKind::kCuda) {
    if (abi::Error* error = api.stream(&stream)) return error;
    if (abi::Error* error = api.device_index(&device_index)) return error;
  }
  try {
    const DefaultArithmetic arithmetic;
    return to_error(api, operation(frame, {kind, device_index.answer}, stream.answer));
  } catch (const std::exception& failure) {
    return to_error(api, {StatusCode::kDeviceError, failure.what()});
  }
}

template <DeviceKind kKind, Run kRun>
nb::capsule handler() {
  abi::Handler* const function = [](const abi::Frame* frame) { return handle(*frame, kKind, kRun); };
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
