// An NVTX range in the domain "sparsemla". NVTX comes with the CUDA toolkit, so a build without it has no ranges.
#pragma once

#ifdef SPARSEMLA_WITH_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace sparsemla::ops {

class ProfilerRange {
 public:
#ifdef SPARSEMLA_WITH_CUDA
  explicit ProfilerRange(const char* name) {
    const nvtxEventAttributes_t attributes{.version = NVTX_VERSION,
                                           .size = sizeof(nvtxEventAttributes_t),
                                           .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                           .message = {.ascii = name}};
    nvtxDomainRangePushEx(domain(), &attributes);
  }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { nvtxDomainRangePop(domain()); }

 private:
  static nvtxDomainHandle_t domain() {
    static auto* const handle = nvtxDomainCreateA("sparsemla");
    return handle;
  }
#else
  explicit ProfilerRange(const char* /*name*/) {}
#endif
};

}  // namespace sparsemla::ops
