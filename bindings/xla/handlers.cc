#include "xla/handlers.h"

#include <algorithm>
#include <cfenv>
#include <exception>
#include <string>

namespace sparsemla::xla {
namespace {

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

}  // namespace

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

}  // namespace sparsemla::xla
