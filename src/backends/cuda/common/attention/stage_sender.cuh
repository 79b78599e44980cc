// How the general kernel's loaders fill its ring: a whole stage at a time, with the rows as they lie in the cache.
#pragma once

#include "backends/cuda/common/attention/row_copies.cuh"
#include "backends/cuda/common/attention/storage.cuh"

namespace sparsemla::gpu::attention {

template <class Config>
class StageSender {
  using Row = typename Config::Row;

 public:
  __device__ __forceinline__ StageSender(const Params& params, Storage<Config>& shared)
      : params_(params), shared_(shared) {}

  __device__ __forceinline__ uint32_t* spare_words() const { return shared_.spare; }

  // For a whole warp. `describe` fills in the warp's part of a tile's header.
  template <class Describe>
  __device__ __forceinline__ void send(const Seat& seat, const WarpRows& rows, const Describe& describe) {
    const SharedAddress to =
        shared_address(shared_.key_stage(params_, position_.stage)) + Config::tile_offset(seat.warp * kWarpKeys, 0);
    PhaseBarrier& filled = shared_.key_ring.filled[position_.stage];
    shared_.key_ring.await_free(position_);
    if (rows.held_by(seat.lane)) {
      copy_scales(to, rows, seat.lane % kWarpKeys);
      describe(shared_.headers[position_.stage], 0);
    }
    // The copy engine cannot write the zeros of a key that nobody sees.
    if (Config::kBulkCopies && params_.rows_aligned && rows.wanted == kAllWarpKeys) {
      if constexpr (Config::kBulkCopies)
        Config::Arch::template copy_rows<Row>(to, rows, filled, params_.reads_keys_once);
      if constexpr (Row::kSeparateScaleBytes > 0) filled.hold_for_copies();
    } else {
      params_.rows_aligned ? copy_aligned_rows<Config>(to, rows, seat.lane)
                           : copy_unaligned_rows<Config>(to, rows, seat.lane, {0, Row::kCopiedBytes});
      filled.hold_for_copies();
    }
    filled.arrive();
    position_.advance(params_.key_stages);
  }

 private:
  __device__ __forceinline__ static void copy_scales(SharedAddress to, const WarpRows& rows, int row) {
#pragma unroll
    for (int offset = 0; offset < Row::kSeparateScaleBytes; offset += 4) {
      copy_async<4>(to + Config::tile_offset(row, Row::kScaleOffset + offset), rows.own.scales + offset,
                    rows.wants(row));
    }
  }

  const Params& params_;
  Storage<Config>& shared_;
  RingPosition position_;
};

}  // namespace sparsemla::gpu::attention
