// How the wide kernel's producers fill its stages: swizzled, and each split as soon as it is free.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/wide/storage.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/tma.cuh"

namespace sparsemla::gpu::sm90::wide {

template <class Config>
class SliceLoader {
  using Row = typename Config::Row;
  using Header = TileHeader<Config::kTileKeys>;

 public:
  static constexpr bool kLoadsQueries = false;

  __device__ __forceinline__ SliceLoader(const Params& params, const KeyRuns& runs, Storage<Config>& shared)
      : params_(params), runs_(runs), shared_(shared) {}

  __device__ __forceinline__ uint32_t* spare_words() const { return shared_.spare; }

  // For a whole warp. `describe` fills in the warp's split of a tile's header.
  template <class Describe>
  __device__ __forceinline__ void load(const ThreadCoord& coord, const WarpRows& rows, const Describe& describe) {
    if (const Entry run = find_run(coord, rows); run.valid()) {
      fill(coord, rows, describe, 0,
           [&](Slice slice, SharedAddress to, Mbarrier& full) { copy_run(slice, to, run, coord, full); });
    } else if (params_.rows_aligned) {
      const LaneRows own(rows, coord.lane);
      fill(coord, rows, describe, Header::kWrittenByThreads, [&](Slice slice, SharedAddress to, Mbarrier& full) {
        own.copy(slice, to, coord.lane);
        full.track_cp_async();
      });
    } else {
      fill(coord, rows, describe, Header::kWrittenByThreads, [&](Slice slice, SharedAddress to, Mbarrier& full) {
#pragma unroll 1
        for (int chunk = 0; chunk < Row::kChunks; ++chunk) {
          if (slice_of_chunk(chunk) == slice)
            copy_unaligned_rows<Config>(to, rows, coord.lane, {128 * chunk, 128 * (chunk + 1)});
        }
        full.track_cp_async();
      });
    }
    position_.advance(kStages);
  }

 private:
  // Eight lanes copy a chunk of a row, so each lane serves four rows. Their addresses are ready before a split is free.
  class LaneRows {
   public:
    __device__ __forceinline__ LaneRows(const WarpRows& rows, int lane) : wanted_(rows.wanted >> (lane / 8)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) from_[i] = rows.values(4 * i + lane / 8) + lane % 8 * 16;
    }

    __device__ __forceinline__ void copy(Slice slice, SharedAddress to, int lane) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const SharedAddress row = to + Config::tile_offset(4 * i + lane / 8, lane % 8 * 16);
#pragma unroll
        for (int chunk = 0; chunk < Row::kChunks; ++chunk) {
          if (slice_of_chunk(chunk) == slice)
            ptx::cp_async<16>(row + chunk * Config::kChunkBytes, from_[i] + 128 * chunk, ((wanted_ >> 4 * i) & 1) != 0);
        }
      }
    }

   private:
    const std::byte* from_[4];
    uint32_t wanted_;
  };

  template <class Describe, class Copy>
  __device__ __forceinline__ void fill(const ThreadCoord& coord, const WarpRows& rows, const Describe& describe,
                                       uint32_t flags, const Copy& copy) const {
    const SharedAddress to = shared_.key_stage(position_.stage) + Config::tile_offset(coord.warp * kWarpKeys, 0);
#pragma unroll
    for (const Slice slice : {kFront, kMiddle, kBack}) {
      auto& ring = shared_.key_rings[slice];
      ring.producer_acquire(position_);
      copy(slice, to, ring.full[position_.stage]);
      if (slice == kFront && rows.held_by(coord.lane)) describe(shared_.headers[position_.stage], flags);
      ring.full[position_.stage].arrive();
    }
  }

  // The first row's entry if all 16 are wanted and follow each other in a page; otherwise none.
  __device__ __forceinline__ Entry find_run(const ThreadCoord& coord, const WarpRows& rows) const {
    if (!runs_.mapped) return {};
    const Entry own = rows.own.entry;
    const Entry first{__shfl_sync(kAllLanes, own.page, rows.first_lane),
                      __shfl_sync(kAllLanes, own.row, rows.first_lane)};
    const bool follows = !rows.own.extra & (own.page == first.page) & (own.row == first.row + coord.lane % kWarpKeys);
    const uint32_t consecutive = __ballot_sync(kAllLanes, follows) >> rows.first_lane;
    return (consecutive & rows.wanted) == kAllWarpKeys ? first : Entry{};
  }

  __device__ __forceinline__ void copy_run(Slice slice, SharedAddress to, Entry run, const ThreadCoord& coord,
                                           Mbarrier& full) const {
    const int chunks = slice == kFront ? Row::kChunks - 4 : 2;
    if (!ptx::elect_one()) return;
    full.expect_tx(chunks * kWarpKeys * 128);
    if (runs_.paired && coord.warp % 2 != rank_in_pair<Config>(coord)) return;
    const uint64_t policy = ptx::l2_policy(!params_.reads_keys_once);
#pragma unroll
    for (int chunk = 0; chunk < Row::kChunks; ++chunk) {
      if (slice_of_chunk(chunk) != slice) continue;
      const SharedAddress chunk_to = to + chunk * Config::kChunkBytes;
      if (runs_.paired) {
        ptx::tma_load_3d_multicast(chunk_to, runs_.map, {128 * chunk, run.row, run.page}, full, policy);
      } else {
        ptx::tma_load_3d(chunk_to, runs_.map, {128 * chunk, run.row, run.page}, full, policy);
      }
    }
  }

  const Params& params_;
  const KeyRuns& runs_;
  Storage<Config>& shared_;
  PipelineState position_;
};

}  // namespace sparsemla::gpu::sm90::wide
