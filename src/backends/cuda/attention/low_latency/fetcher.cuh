// Starts the copies of all of a part's rows. A warp has 8 keys of every tile, and so each lane one key.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/producer/listed_key.cuh"
#include "backends/cuda/attention/low_latency/storage.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/tma.cuh"

namespace sparsemla::gpu::sm90::short_parts {

template <class Shape>
class Fetcher {
  using Row = typename Shape::Row;
  static_assert(kMostTiles * kFetchedKeys == kWarpSize);

 public:
  __device__ __forceinline__ Fetcher(ShortStorage<Shape>& shared, const Seat& seat, int32_t part_keys)
      : shared_(shared),
        seat_(seat),
        part_keys_(part_keys),
        own_tile_(seat.lane / kFetchedKeys),
        own_key_(own_tile_ * kTileKeys + seat.warp * kFetchedKeys + seat.lane % kFetchedKeys) {}

  __device__ __forceinline__ void run(const Params& params) const {
    const bool in_part = own_key_ < part_keys_;
    const ListedKey listed(params, own_row(), in_part ? own_part() * part_keys_ + own_key_ : -1);
    listed.await_earlier_kernels();
    const FoundKey key = listed.find();
    const uint32_t seen = __ballot_sync(kAllLanes, key.seen);
    // A copy from each lane starts sooner, but with separate scales it makes the kernel spill.
    if constexpr (Row::kSeparateScaleBytes == 0) {
      if (key.seen)
        ptx::tma_load_1d(own_place(), key.values, Row::kCopiedBytes, shared_.full[own_tile_], ptx::l2_policy(false));
    } else {
      copy_rows(key, seen);
    }
    ptx::pdl_launch_dependents();

    Mbarrier& full = shared_.full[own_tile_];
    if (__builtin_expect(in_part & !key.seen, 0)) clear_row();
    if constexpr (Row::kSeparateScaleBytes > 0) {
      if (in_part) copy_scales(key);
      full.track_cp_async();
    }
    if (seat_.lane % kFetchedKeys == 0) shared_.seen[own_tile_][seat_.warp] = static_cast<uint8_t>(seen >> seat_.lane);
    if (own_key_ == 0) shared_.overruns = key.overruns;
    full.arrive_expect_tx(key.seen ? Row::kCopiedBytes : 0);
  }

 private:
  __device__ __forceinline__ SharedAddress own_place() const {
    return shared_address(shared_.stage(0)) + own_key_ * Row::kStride;
  }

  // One lane starts them all.
  __device__ __forceinline__ void copy_rows(const FoundKey& key, uint32_t seen) const {
    const uint64_t policy = ptx::l2_policy(false);
#pragma unroll 1
    for (int tile = 0; seen != 0; ++tile, seen >>= kFetchedKeys) {
      const SharedAddress to = shared_address(shared_.stage(tile)) + seat_.warp * kFetchedKeys * Row::kStride;
      const std::byte* from[kFetchedKeys];
#pragma unroll
      for (int i = 0; i < kFetchedKeys; ++i) from[i] = pointer_of_lane(key.values, tile * kFetchedKeys + i);
      if (ptx::elect_one()) {
#pragma unroll
        for (int i = 0; i < kFetchedKeys; ++i) {
          if (((seen >> i) & 1) != 0)
            ptx::tma_load_1d(to + i * Row::kStride, from[i], Row::kCopiedBytes, shared_.full[tile], policy);
        }
      }
    }
  }

  __device__ __forceinline__ void clear_row() const {
    auto* pieces = reinterpret_cast<uint4*>(shared_.stage(0) + own_key_ * Row::kStride);
#pragma unroll 1
    for (int piece = 0; piece < Row::kCopiedBytes / 16; ++piece) pieces[piece] = {};
  }

  __device__ __forceinline__ void copy_scales(const FoundKey& key) const {
#pragma unroll
    for (int offset = 0; offset < Row::kSeparateScaleBytes; offset += 4)
      ptx::cp_async<4>(own_place() + Row::kScaleOffset + offset, key.scales + offset, key.seen);
  }

  ShortStorage<Shape>& shared_;
  const Seat seat_;
  const int32_t part_keys_;
  const int own_tile_;
  const int own_key_;  // Within the part.
};

}  // namespace sparsemla::gpu::sm90::short_parts
