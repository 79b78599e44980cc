// The instruction sets that the files of this folder are compiled for. Include it before any header of Highway's.
// The variants in between would add compile time and no speed, and scalable vectors cannot form a register tile.
#pragma once

#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))

// Highway's assertions would need its library, which is not linked.
#define HWY_IS_DEBUG_BUILD 0
