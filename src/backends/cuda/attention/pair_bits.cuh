// What a producer's lane knows of its pair of tiles and of who sees its key, in one register.
#pragma once

#include <cstdint>

#include "backends/cuda/runtime/launch.cuh"

namespace sparsemla::gpu::attention {

class PairBits {
 public:
  PairBits() = default;
  __device__ __forceinline__ PairBits(int tiles, bool last, bool extra, bool overruns)
      : bits_(tiles << kTilesShift | (last ? kLast : 0) | (extra ? kExtra : 0) | (overruns ? kOverruns : 0)) {}

  __device__ __forceinline__ void set_seen_by(uint32_t seen_by, uint32_t all_tokens) {
    bits_ |= seen_by | (seen_by == all_tokens ? kSeenByAll : 0);
  }
  __device__ __forceinline__ void hide_unless(bool shown) { bits_ &= shown ? ~0U : ~(kSeenBy | kSeenByAll); }

  // For a whole warp.
  __device__ __forceinline__ int tiles() const { return __shfl_sync(kAllLanes, bits_ >> kTilesShift, 0); }
  __device__ __forceinline__ bool last() const { return (bits_ & kLast) != 0; }  // The lane's tile ends its item.
  __device__ __forceinline__ bool extra() const { return (bits_ & kExtra) != 0; }
  __device__ __forceinline__ bool overruns() const { return (bits_ & kOverruns) != 0; }
  __device__ __forceinline__ bool seen_by_all() const { return (bits_ & kSeenByAll) != 0; }
  // If 0, the key is not read and its row is filled with zeros.
  __device__ __forceinline__ uint32_t seen_by() const { return bits_ & kSeenBy; }

 private:
  static constexpr uint32_t kSeenBy = 0xFF;
  static constexpr uint32_t kSeenByAll = 0x100;
  static constexpr uint32_t kExtra = 0x200;
  static constexpr uint32_t kLast = 0x400;
  static constexpr uint32_t kOverruns = 0x800;
  static constexpr int kTilesShift = 12;
  uint32_t bits_ = 0;
};

}  // namespace sparsemla::gpu::attention
