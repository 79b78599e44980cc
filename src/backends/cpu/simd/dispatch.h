// Chooses an instruction set at run time. Highway's own choice is the only part of it that is not in its headers, and
// distributions ship that part as a shared library, which every machine that runs ours would then need.
#pragma once

#include <array>

namespace sparsemla::cpu {

// The baseline is what the compiler's flags allow everywhere.
enum SimdTarget { kBaselineTarget, kNeonTarget, kAvx2Target, kAvx512Target };

inline constexpr std::array kSimdTargets{kAvx512Target, kAvx2Target, kNeonTarget, kBaselineTarget};  // The best first.

// Whether the build has code for the target, and this CPU its instructions.
bool can_run(SimdTarget target);
SimdTarget best_simd_target();

// The best one, unless a test assigns another.
inline SimdTarget& simd_target() {
  static SimdTarget target = best_simd_target();
  return target;
}

}  // namespace sparsemla::cpu
