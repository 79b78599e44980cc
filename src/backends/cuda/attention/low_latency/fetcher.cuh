// Starts the copies of all of a split's rows. A warp has 8 keys of every tile, and so each lane one key.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/low_latency/storage.cuh"
#include "backends/cuda/attention/producer/listed_key.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/tma.cuh"

namespace sparsemla::gpu::sm90::low_latency {

template <class Shape>
class Producer {
  using Row = typename Shape::Row;
  static_assert(kMostTiles * kProducerKeys == kWarpSize);

 public:
  __device__ __forceinline__ Producer(Storage<Shape>& shared, const ThreadCoord& coord, int32_t split_keys)
      : shared_(shared),
        coord_(coord),
        split_keys_(split_keys),
        own_tile_(coord.lane / kProducerKeys),
        own_key_(own_tile_ * kTileKeys + coord.warp * kProducerKeys + coord.lane % kProducerKeys) {}

  __device__ __forceinline__ void run(const Params& params) const {
    const bool in_split = own_key_ < split_keys_;
    const ListedKey listed(params, own_row(), in_split ? own_split() * split_keys_ + own_key_ : -1);
    listed.pdl_wait_after_addresses();
    const FoundKey key = listed.find();
    const uint32_t seen = __ballot_sync(kAllLanes, key.seen);
    // A copy from each lane starts sooner, but with separate scales it makes the kernel spill.
    if constexpr (Row::kSeparateScaleBytes == 0) {
      if (key.seen)
        ptx::tma_load_1d(own_address(), key.values, Row::kCopiedBytes, shared_.full[own_tile_], ptx::l2_policy(false));
    } else {
      copy_rows(key, seen);
    }
    ptx::pdl_launch_dependents();

    Mbarrier& full = shared_.full[own_tile_];
    if (__builtin_expect(in_split & !key.seen, 0)) clear_row();
    if constexpr (Row::kSeparateScaleBytes > 0) {
      if (in_split) copy_scales(key);
      full.track_cp_async();
    }
    if (coord_.lane % kProducerKeys == 0)
      shared_.seen[own_tile_][coord_.warp] = static_cast<uint8_t>(seen >> coord_.lane);
    if (own_key_ == 0) shared_.overruns = key.overruns;
    full.arrive_expect_tx(key.seen ? Row::kCopiedBytes : 0);
  }

 private:
  __device__ __forceinline__ SharedAddress own_address() const {
    return shared_address(shared_.stage(0)) + own_key_ * Row::kStride;
  }

  // One lane starts them all.
  __device__ __forceinline__ void copy_rows(const FoundKey& key, uint32_t seen) const {
    const uint64_t policy = ptx::l2_policy(false);
#pragma unroll 1
    for (int tile = 0; seen != 0; ++tile, seen >>= kProducerKeys) {
      const SharedAddress to = shared_address(shared_.stage(tile)) + coord_.warp * kProducerKeys * Row::kStride;
      const std::byte* from[kProducerKeys];
#pragma unroll
      for (int i = 0; i < kProducerKeys; ++i) from[i] = pointer_of_lane(key.values, tile * kProducerKeys + i);
      if (ptx::elect_one()) {
#pragma unroll
        for (int i = 0; i < kProducerKeys; ++i) {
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
      ptx::cp_async<4>(own_address() + Row::kScaleOffset + offset, key.scales + offset, key.seen);
  }

  Storage<Shape>& shared_;
  const ThreadCoord coord_;
  const int32_t split_keys_;
  const int own_tile_;
  const int own_key_;  // Within the split.
};

}  // namespace sparsemla::gpu::sm90::low_latency
