#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace sparsemla {

// kFloat4E2M1 occurs only inside cache formats, whose tensors are bytes.
enum class DType { kBool, kUInt8, kFloat8E4M3, kBFloat16, kFloat16, kFloat32, kInt32, kInt64, kFloat4E2M1 };

enum class DeviceKind { kCpu, kCuda };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

// A view of the caller's memory. A default-constructed tensor stands for an optional argument left out.
// Strides count elements, and the last axis must be contiguous.
struct Tensor {
  static constexpr int kMaxRank = 8;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = -1;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};

  bool given() const { return rank >= 0; }

  // Row-major, without gaps.
  static Tensor contiguous(const void* data, DType dtype, std::initializer_list<int64_t> shape, Device device = {});
};

}  // namespace sparsemla
