#include "backends/cpu/simd/dispatch.h"

#include "backends/cpu/simd/targets.h"

#include <hwy/targets.h>
#include <sys/auxv.h>

#include <algorithm>

namespace sparsemla::cpu {

// The features are those that Highway compiles each target with.
bool can_run(SimdTarget target) {
#if HWY_ARCH_X86
  __builtin_cpu_init();  // A constructor may call before the one that does this.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  if (target == kAvx2Target) return (HWY_TARGETS & HWY_AVX2) != 0 && avx2;
  if (target == kAvx512Target) return (HWY_TARGETS & HWY_AVX3) != 0 && avx512;
#elif HWY_ARCH_ARM_A64
  if (target == kNeonTarget) return (HWY_TARGETS & HWY_NEON) != 0 && (getauxval(AT_HWCAP) & HWCAP_AES) != 0;
#endif
  return target == kBaselineTarget;
}

SimdTarget best_simd_target() { return *std::ranges::find_if(kSimdTargets, can_run); }

}  // namespace sparsemla::cpu
