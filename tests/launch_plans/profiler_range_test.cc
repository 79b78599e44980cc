// Stands in for a profiler, which NVTX lets a program link in.
#include <gtest/gtest.h>
#include <nvtx3/nvToolsExt.h>

#include <array>
#include <string>

#include "sparsemla/sparsemla.h"

namespace sparsemla::test {
namespace {

std::string* trace = nullptr;

nvtxDomainHandle_t create_domain(const char* name) {
  return reinterpret_cast<nvtxDomainHandle_t>(const_cast<char*>(name));
}

int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* attributes) {
  if (trace != nullptr) *trace += std::string(reinterpret_cast<char*>(domain)) + ":" + attributes->message.ascii + "(";
  return 0;
}

int pop(nvtxDomainHandle_t /*domain*/) {
  if (trace != nullptr) *trace += ')';
  return 0;
}

int attach(NvtxGetExportTableFunc_t export_table) {
  NvtxFunctionTable table = nullptr;
  unsigned int size = 0;
  static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  *table[NVTX_CBID_CORE2_DomainCreateA] = reinterpret_cast<NvtxFunctionPointer>(create_domain);
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = reinterpret_cast<NvtxFunctionPointer>(push);
  *table[NVTX_CBID_CORE2_DomainRangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}

[[gnu::constructor]] void offer_profiler() { InitializeInjectionNvtx2_fnptr = attach; }

TEST(ProfilerRange, SurroundsACallThatRuns) {
  std::array<float, 3> x{1.0F, 3.0F, 2.0F};
  float value = 0.0F;
  int32_t index = 0;
  const TopKArgs args{.x = Tensor::contiguous(x.data(), DType::kFloat32, {1, 3}),
                      .k = 1,
                      .out_values = Tensor::contiguous(&value, DType::kFloat32, {1, 1}),
                      .out_indices = Tensor::contiguous(&index, DType::kInt32, {1, 1})};
  alignas(16) std::array<std::byte, 1024> workspace{};
  size_t bytes = 0;
  std::string seen;
  trace = &seen;
  EXPECT_TRUE(workspace_size(args, Backend::kReference, bytes).ok());
  EXPECT_TRUE(top_k(args, {Backend::kReference, nullptr, workspace.data(), workspace.size()}).ok());
  trace = nullptr;
  EXPECT_EQ(seen, "sparsemla:top_k()");
}

}  // namespace
}  // namespace sparsemla::test
