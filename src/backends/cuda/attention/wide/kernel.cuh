// The wide attention kernel: 64 Q rows over 16-bit keys, which wgmma reads in shared memory. See
// docs/kernels/attention.md.
#pragma once

#include <cstdint>

#include "backends/cuda/attention/producer/producer.cuh"
#include "backends/cuda/attention/wide/pv_consumer.cuh"
#include "backends/cuda/attention/wide/qk_pv_consumer.cuh"
#include "backends/cuda/attention/wide/storage.cuh"
#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/registers.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/runtime/tensor_map.h"

namespace sparsemla::gpu::attention::wide {

// Fills the stages for the producer: swizzled, and each slice as soon as it is free.
template <class Config>
class SliceLoader {
  using Row = typename Config::Row;
  using Header = TileHeader<Config::kTileKeys>;

 public:
  static constexpr bool kLoadsQueries = false;
  static constexpr bool kFewRegisters = false;

  __device__ __forceinline__ SliceLoader(const Params& params, const KeyRuns& runs, Storage<Config>& shared)
      : params_(params), runs_(runs), shared_(shared) {}

  __device__ __forceinline__ uint32_t* spare_words() const { return shared_.spare; }

  // For a whole warp. `describe` fills in the warp's part of the tile's header.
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
  // Eight lanes copy a chunk of a row, so each lane serves four rows. Their addresses are ready before a slice is free.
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

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    wide_attention_kernel(const __grid_constant__ Params params, const __grid_constant__ KeyRuns runs) {
  auto& shared = shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) {
    shared.init_barriers(runs);
    if (runs.mapped) ptx::prefetch_tensor_map(runs.map);
  }
  Cluster::current().sync();
  ptx::pdl_launch_dependents();

  const ThreadCoord coord = thread_coord<Config>(params);
  if (coord.role == 0) {
    ptx::setmaxnreg_inc<240>();
    pdl_wait_unless_warming_up(coord);
    QkPvConsumer<Config>(params, runs, shared, coord).run();
  } else if (coord.role == 1) {
    ptx::setmaxnreg_inc<176>();
    pdl_wait_unless_warming_up(coord);
    PvConsumer<Config>(params, runs, shared, coord).run();
  } else {
    ptx::setmaxnreg_dec<88>();
    const SliceLoader<Config> loader(params, runs, shared);
    if (params.sharing_groups != nullptr) {
      Producer<Config, SliceLoader<Config>, UnionList>(params, loader).run();
    } else {
      run_producer<Config>(params, loader);
    }
  }
  // The other CTA may still be freeing stages here.
  if (runs.paired) Cluster::current().sync();
}

template <class Config>
Status launch_wide(const Launch& launch, int ctas, int shared_bytes, const Params& params) {
  const KeysView& keys = params.problem.keys;
  KeyRuns runs;
  runs.mapped = (!keys.sparse || params.sharing_groups != nullptr) && keys.cache.page_size.value() >= kWarpKeys &&
                map_cache_rows(keys.cache, Config::Row::kCopiedBytes, kWarpKeys, runs.map);
  runs.paired = runs.mapped && !keys.sparse && params.group_ctas.value() % 2 == 0 && params.warm_up_ctas == 0;
  return launch_kernel<wide_attention_kernel<Config>>(
      launch, {ctas, Config::kThreads, shared_bytes, runs.paired ? 2 : 1}, params, runs);
}

template <class Config>
constexpr Variant describe() {
  return {.q_rows = Config::kQRows,
          .tile_keys = Config::kTileKeys,
          .ctas_per_sm = 1,
          .shared_limit = Config::Traits::kSharedBytes,
          .converts_queries = false,
          .uses_pdl = true,
          .takes_unions = true,
          .thread_accs = Config::kQRows * Config::Row::kValueWidth / kAccThreads,
          .fixed_bytes = sizeof(Storage<Config>),
          .stage_bytes = Config::kStageBytes,
          .tile_microseconds = Config::Traits::kWideTileMicroseconds,
          .launch = launch_wide<Config>};
}

}  // namespace sparsemla::gpu::attention::wide
