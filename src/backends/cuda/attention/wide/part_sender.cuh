// How the wide kernel's loaders fill its stages: swizzled, and each part as soon as it is free.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/wide/storage.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/tma.cuh"

namespace sparsemla::gpu::sm90::wide {

template <class Config>
class PartSender {
  using Row = typename Config::Row;
  using Header = TileHeader<Config::kTileKeys>;

 public:
  static constexpr bool kSendsQueries = false;

  __device__ __forceinline__ PartSender(const Params& params, const KeyRuns& runs, WideStorage<Config>& shared)
      : params_(params), runs_(runs), shared_(shared) {}

  __device__ __forceinline__ uint32_t* spare_words() const { return shared_.spare; }

  // For a whole warp. `describe` fills in the warp's part of a tile's header.
  template <class Describe>
  __device__ __forceinline__ void send(const Seat& seat, const WarpRows& rows, const Describe& describe) {
    if (const Entry run = find_run(seat, rows); run.valid()) {
      fill(seat, rows, describe, 0,
           [&](Part part, SharedAddress to, Mbarrier& full) { copy_run(part, to, run, seat, full); });
    } else if (params_.rows_aligned) {
      const LaneRows own(rows, seat.lane);
      fill(seat, rows, describe, Header::kWrittenByThreads, [&](Part part, SharedAddress to, Mbarrier& full) {
        own.copy(part, to, seat.lane);
        full.track_cp_async();
      });
    } else {
      fill(seat, rows, describe, Header::kWrittenByThreads, [&](Part part, SharedAddress to, Mbarrier& full) {
#pragma unroll 1
        for (int chunk = 0; chunk < Row::kChunks; ++chunk) {
          if (part_of_chunk(chunk) == part)
            copy_unaligned_rows<Config>(to, rows, seat.lane, {128 * chunk, 128 * (chunk + 1)});
        }
        full.track_cp_async();
      });
    }
    position_.advance(kStages);
  }

 private:
  // Eight lanes copy a chunk of a row, so each lane serves four rows. Their addresses are ready before a part is free.
  class LaneRows {
   public:
    __device__ __forceinline__ LaneRows(const WarpRows& rows, int lane) : wanted_(rows.wanted >> (lane / 8)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) from_[i] = rows.values(4 * i + lane / 8) + lane % 8 * 16;
    }

    __device__ __forceinline__ void copy(Part part, SharedAddress to, int lane) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const SharedAddress row = to + Config::tile_offset(4 * i + lane / 8, lane % 8 * 16);
#pragma unroll
        for (int chunk = 0; chunk < Row::kChunks; ++chunk) {
          if (part_of_chunk(chunk) == part)
            ptx::cp_async<16>(row + chunk * Config::kChunkBytes, from_[i] + 128 * chunk, ((wanted_ >> 4 * i) & 1) != 0);
        }
      }
    }

   private:
    const std::byte* from_[4];
    uint32_t wanted_;
  };

  template <class Describe, class Copy>
  __device__ __forceinline__ void fill(const Seat& seat, const WarpRows& rows, const Describe& describe, uint32_t flags,
                                       const Copy& copy) const {
    const SharedAddress to = shared_.key_stage(position_.stage) + Config::tile_offset(seat.warp * kWarpKeys, 0);
#pragma unroll
    for (const Part part : {kFront, kMiddle, kBack}) {
      auto& ring = shared_.key_rings[part];
      ring.producer_acquire(position_);
      copy(part, to, ring.full[position_.stage]);
      if (part == kFront && rows.held_by(seat.lane)) describe(shared_.headers[position_.stage], flags);
      ring.full[position_.stage].arrive();
    }
  }

  // The first row's entry if all 16 are wanted and follow each other in a page; otherwise none.
  __device__ __forceinline__ Entry find_run(const Seat& seat, const WarpRows& rows) const {
    if (!runs_.mapped) return {};
    const Entry own = rows.own.entry;
    const Entry first{__shfl_sync(kAllLanes, own.page, rows.first_lane),
                      __shfl_sync(kAllLanes, own.row, rows.first_lane)};
    const bool follows = !rows.own.extra & (own.page == first.page) & (own.row == first.row + seat.lane % kWarpKeys);
    const uint32_t followers = __ballot_sync(kAllLanes, follows) >> rows.first_lane;
    return (followers & rows.wanted) == kAllWarpKeys ? first : Entry{};
  }

  __device__ __forceinline__ void copy_run(Part part, SharedAddress to, Entry run, const Seat& seat,
                                           Mbarrier& full) const {
    const int chunks = part == kFront ? Row::kChunks - 4 : 2;
    if (!ptx::elect_one()) return;
    full.expect_tx(chunks * kWarpKeys * 128);
    if (runs_.paired && seat.warp % 2 != rank_in_pair<Config>(seat)) return;
    const uint64_t policy = ptx::l2_policy(!params_.reads_keys_once);
#pragma unroll
    for (int chunk = 0; chunk < Row::kChunks; ++chunk) {
      if (part_of_chunk(chunk) != part) continue;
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
  WideStorage<Config>& shared_;
  PipelineState position_;
};

}  // namespace sparsemla::gpu::sm90::wide
