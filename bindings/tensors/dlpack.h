// The layout of DLPack 1.x's C exchange table, which nanobind's own DLPack declarations lack.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>

namespace sparsemla::python::dlpack {

using Tensor = nanobind::dlpack::dltensor;
using TypeCode = nanobind::dlpack::dtype_code;

inline constexpr uint32_t kMajorVersion = 1;
inline constexpr const char* kTableAttribute = "__dlpack_c_exchange_api__";
inline constexpr const char* kTableCapsule = "dlpack_exchange_api";

struct Version {
  uint32_t major;
  uint32_t minor;
};

struct ManagedTensor;

// Each function returns 0 on success.
struct ExchangeTable {
  using ErrorHandler = void (*)(void* context, const char* kind, const char* message);

  Version version;
  const ExchangeTable* older;
  int (*allocate)(Tensor* prototype, ManagedTensor** out, void* error_context, ErrorHandler);
  int (*share)(void* object, ManagedTensor** out);
  int (*wrap)(ManagedTensor*, void** object);
  int (*view)(void* object, Tensor* out);  // May be null.
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

}  // namespace sparsemla::python::dlpack
