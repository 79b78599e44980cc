#pragma once

#include <string>
#include <utility>

namespace sparsemla {

enum class StatusCode {
  kOk,
  kInvalidArgument,  // A wrong shape, device or parameter.
  kInvalidType,      // A wrong element type.
  kUnsupported,      // The forced back end, or every back end, cannot do the job.
  kDeviceError,      // The CUDA runtime refused a call.
};

// The outcome of a call. Success holds no message and allocates nothing.
class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(StatusCode code, std::string message) : code_(code), message_(std::move(message)) {}

  bool ok() const { return code_ == StatusCode::kOk; }
  StatusCode code() const { return code_; }
  const std::string& message() const { return message_; }

 private:
  StatusCode code_ = StatusCode::kOk;
  std::string message_;
};

}  // namespace sparsemla
