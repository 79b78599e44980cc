// What the rest of the library needs from the CUDA runtime, without its headers.
#pragma once

#include <cstddef>

#include "sparsemla/status.h"

namespace sparsemla::gpu {

struct DeviceInfo {
  int compute_capability = 0;  // 90 for an H100.
  int sm_count = 0;
  int shared_bytes_per_cta = 0;  // The most that a kernel can ask for.
};

inline constexpr int kMaxDevices = 64;

// Success if there is a driver and such a device. Creates no context.
Status check_device(int device);

// For a device that passed check_device.
const DeviceInfo& device_info(int device);

// Makes a device current until the end of the scope. The thread then has its earlier context again, or none.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  void* previous_ = nullptr;  // A CUcontext.
  bool switched_ = false;
};

// Copies after the stream's earlier work, and waits for the copy.
Status copy_to_host(void* host, const void* device, size_t bytes, void* stream);

// `error` is a cudaError_t.
Status cuda_status(int error, const char* doing);

}  // namespace sparsemla::gpu
