// How the general kernel's loaders fill its ring: a whole stage at a time, with the rows as they lie in the cache.
#pragma once

#include "backends/cuda/attention/general/storage.cuh"
#include "backends/cuda/attention/producer/row_copies.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/cp_async.cuh"

namespace sparsemla::gpu::attention {

template <class Config>
class StageSender {
  using Row = typename Config::Row;

 public:
  static constexpr bool kSendsQueries = true;

  __device__ __forceinline__ StageSender(const Params& params, Storage<Config>& shared)
      : params_(params), shared_(shared) {}

  __device__ __forceinline__ uint32_t* spare_words() const { return shared_.spare; }

  // For a whole warp. `describe` fills in the warp's part of a tile's header.
  template <class Describe>
  __device__ __forceinline__ void send(const Seat& seat, const WarpRows& rows, const Describe& describe) {
    Mbarrier& full = shared_.key_ring.full[position_.stage];
    const SharedAddress to = await_own_rows(seat);
    if (rows.held_by(seat.lane)) {
      copy_scales(to, rows, seat.lane % kWarpKeys);
      describe(shared_.headers[position_.stage], 0);
    }
    // TMA cannot write the zeros of a key that nobody sees.
    if (Config::kBulkCopies && params_.rows_aligned && rows.wanted == kAllWarpKeys) {
      if constexpr (Config::kBulkCopies) Config::Arch::template copy_rows<Row>(to, rows, full, params_.reads_keys_once);
      if constexpr (Row::kSeparateScaleBytes > 0) full.track_cp_async();
    } else {
      params_.rows_aligned ? copy_aligned_rows<Config>(to, rows, seat.lane)
                           : copy_unaligned_rows<Config>(to, rows, seat.lane, {0, Row::kCopiedBytes});
      full.track_cp_async();
    }
    full.arrive();
    position_.advance(params_);
  }

  // A warp's lines lie one after another where its rows would. Those past the group's last head are left out.
  __device__ __forceinline__ void send_queries(const Seat& seat, const WorkItem& item) {
    const int32_t lines = item.tokens * params_.problem.heads;
#pragma unroll 1
    for (int first = seat.warp * kWarpLines; first < Config::kLines; first += Config::kStageLines) {
      const int32_t first_line = seat.first_line + first;
      Mbarrier& full = shared_.key_ring.full[position_.stage];
      copy_lines(await_own_rows(seat), item, {first_line, min(first_line + kWarpLines, lines)}, seat.lane, full);
      full.arrive();
      position_.advance(params_);
    }
  }

  // The scorers send a block's first queries, so that its first keys need not wait for that.
  __device__ __forceinline__ void skip_queries() {
    for (int line = 0; line < Config::kLines; line += Config::kStageLines) position_.advance(params_);
  }

 private:
  static constexpr int kWarpLines = Config::kStageLines / Config::kSquadWarps;
  static constexpr int kLatentBytes = 2 * kMlaHead.value_width;

  // With half a stage missing, a tile's second half takes the place of a tile that is one later than usual.
  __device__ __forceinline__ SharedAddress await_own_rows(const Seat& seat) const {
    PipelineState awaited = position_;
    if (Config::kHalvesStages && params_.half_stages % 2 != 0 && seat.warp >= 2) awaited.advance(params_.key_stages);
    shared_.key_ring.producer_acquire(awaited);
    return shared_address(shared_.warp_rows(params_, position_, seat.warp));
  }

  __device__ __forceinline__ const uint16_t* query(const WorkItem& item, int32_t line, bool rope) const {
    return (rope ? params_.problem.q_rope : params_.problem.q_latent)
        .row(item.first_row + params_.heads.quotient(line), params_.heads.remainder(line));
  }

  // Where there is a copy engine, it saves a few tenths of a microsecond over cp.async.
  __device__ __forceinline__ void copy_lines(SharedAddress to, const WorkItem& item, Range lines, int lane,
                                             Mbarrier& full) const {
    if constexpr (Config::kBulkCopies) {
      const int i = lane / 2;
      const bool rope = lane % 2 != 0;
      if (lines.begin + i < lines.end && (Config::kHasRope || !rope)) {
        Config::Arch::copy_bytes(to + i * Config::kLineBytes + (rope ? kLatentBytes : 0),
                                 query(item, lines.begin + i, rope),
                                 rope ? Config::kLineBytes - kLatentBytes : kLatentBytes, full);
      }
      __syncwarp();
    } else {
#pragma unroll 1
      for (int32_t line = lines.begin; line < lines.end; ++line, to += Config::kLineBytes) {
#pragma unroll
        for (int byte = lane * 16; byte < Config::kLineBytes; byte += kWarpSize * 16)
          ptx::cp_async<16>(to + byte, query(item, line, byte >= kLatentBytes) + byte % kLatentBytes / 2);
      }
      full.track_cp_async();
    }
  }

  __device__ __forceinline__ static void copy_scales(SharedAddress to, const WarpRows& rows, int row) {
#pragma unroll
    for (int offset = 0; offset < Row::kSeparateScaleBytes; offset += 4) {
      ptx::cp_async<4>(to + Config::tile_offset(row, Row::kScaleOffset + offset), rows.own.scales + offset,
                       rows.wants(row));
    }
  }

  const Params& params_;
  Storage<Config>& shared_;
  TilePosition position_;
};

}  // namespace sparsemla::gpu::attention
