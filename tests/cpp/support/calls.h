// Running operations in tests.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "array.h"
#include "sparsemla/sparsemla.h"

#define EXPECT_OK(status) EXPECT_EQ((status).message(), "")
#define ASSERT_OK(status) ASSERT_EQ((status).message(), "")

namespace sparsemla::test {

template <class Args>
using Operation = Status (*)(const Args&, const Execution&);

// 0 for an operation that takes no workspace, and for wrong arguments, which the call itself reports.
template <class Args>
int64_t workspace_bytes(const Args& args, Backend backend) {
  size_t bytes = 0;
  if constexpr (requires { workspace_size(args, backend, bytes); }) {
    if (!workspace_size(args, backend, bytes).ok()) return 0;
  }
  return static_cast<int64_t>(bytes);
}

inline Execution with_workspace(Backend backend, const Array& workspace) {
  return {.backend = backend, .workspace = workspace.as<char>().data(), .workspace_bytes = workspace.as<char>().size()};
}

// With a dirty workspace of exactly the size asked for.
template <class Args>
Status run(Operation<Args> operation, const Args& args, Backend backend = Backend::kReference) {
  const Array workspace(DType::kUInt8, {workspace_bytes(args, backend)});
  return operation(args, with_workspace(backend, workspace));
}

using BackendTest = testing::TestWithParam<Backend>;

inline auto host_backends() {
#ifdef SPARSEMLA_WITH_CPU
  return testing::Values(Backend::kReference, Backend::kCpu);
#else
  return testing::Values(Backend::kReference);
#endif
}

inline std::string name_of_backend(const testing::TestParamInfo<Backend>& info) {
  return std::string(backend_name(info.param));
}

}  // namespace sparsemla::test
