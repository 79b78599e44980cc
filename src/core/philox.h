#pragma once

#include <cstdint>

#include "core/portable.h"

namespace sparsemla {

struct PhiloxWords {
  uint32_t x, y, z, w;
};

// Philox4x32-10 (Salmon et al., 2011). The key's low word comes first.
SPARSEMLA_PORTABLE PhiloxWords philox(PhiloxWords counter, uint64_t key) {
  auto key_low = static_cast<uint32_t>(key);
  auto key_high = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter.x;
    const uint64_t second = uint64_t{0xCD9E8D57} * counter.z;
    counter = {static_cast<uint32_t>(second >> 32) ^ counter.y ^ key_low, static_cast<uint32_t>(second),
               static_cast<uint32_t>(first >> 32) ^ counter.w ^ key_high, static_cast<uint32_t>(first)};
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return counter;
}

// The sampler's uniform draw, times 2^31.
SPARSEMLA_PORTABLE uint32_t uniform_31_bits(uint64_t seed, uint64_t offset, uint32_t row, uint32_t stream) {
  return philox({static_cast<uint32_t>(offset), static_cast<uint32_t>(offset >> 32), row, stream}, seed).x & 0x7FFFFFFF;
}

}  // namespace sparsemla
