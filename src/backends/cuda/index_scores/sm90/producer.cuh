// The producer warps, which load key tiles into the pipeline.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/copy_keys.cuh"
#include "backends/cuda/index_scores/sm90/storage.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/tma.cuh"

namespace sparsemla::gpu::index_scores::sm90 {

// The producer warps fill the stages round-robin.
template <int kStages>
class Producer {
 public:
  __device__ __forceinline__ Producer(const Params& params, KeyStages<kStages>& stages, int warp)
      : params_(params),
        cache_(params.job.scoring.cache),
        stages_(stages),
        at_{static_cast<uint32_t>(warp)},
        tile_offset_(warp) {}

  __device__ __forceinline__ void load(const ScoreItem& item, Speculation& speculation) {
    const Range own_tiles{item.tiles.begin + tile_offset_, item.tiles.end};
    if (params_.uses_tma ? load_with_tma(item.request, own_tiles, speculation)
                         : load_with_cp_async(item.request, own_tiles, speculation)) {
      tile_offset_ = (tile_offset_ + kProducerWarps - item.tiles.size() % kProducerWarps) % kProducerWarps;
    }
  }

 private:
  template <class Fill>
  __device__ __forceinline__ void fill_stage(Fill fill) {
    stages_.barriers.producer_acquire(at_);
    __syncwarp();
    fill(stages_.meta[at_.stage], shared_address(stages_.keys[at_.stage]), stages_.barriers.full[at_.stage]);
    KeyStages<kStages>::advance(at_, kProducerWarps);
  }

  // For a tile that begins within the capacity.
  __device__ __forceinline__ const int32_t* page_id_of(const Request& request, int32_t tile) const {
    return cache_.page_table + request.index * cache_.table_stride + cache_.page_size.quotient(tile * kScoreTile);
  }

  // Each lane looks up the page of one tile, 32 tiles ahead, and issues that tile's TMA loads when its stage is free.
  // Both ways of loading return false if the item was dropped.
  __device__ __forceinline__ bool load_with_tma(const Request& request, Range tiles, Speculation& speculation) {
    const uint64_t policy = ptx::l2_policy(params_.schedule.rereads_keys(request));
    constexpr int kBatchTiles = kWarpSize * kProducerWarps;
    const auto page_of = [&](int32_t tile) {
      return ptx::load_or(tile < tiles.end, page_id_of(request, min(tile, tiles.end - 1)), -1);
    };
    int32_t tile = tiles.begin + lane_index() * kProducerWarps;
    if (tile < tiles.end) ptx::prefetch_l2(page_id_of(request, tile));
    speculation.wait_for_inputs();
    int32_t page = page_of(tile);
    if (!speculation.confirm_item()) return false;
    for (; !tiles.empty(); tiles.begin += kBatchTiles) {
      const int count = min(ceil_div(tiles.size(), kProducerWarps), kWarpSize);
      const int32_t key = min(tile, tiles.end - 1) * kScoreTile;
      const Entry entry{cache_.has_page(page) ? page : -1, cache_.page_size.remainder(key)};
      tile += kBatchTiles;
      page = page_of(tile);
      const std::byte* scales = cache_.row_scales(entry);
#pragma unroll 1
      for (int owner = 0; owner < count; ++owner) {
        fill_stage([&](TileMeta& meta, SharedAddress keys, Mbarrier& full) {
          if (lane_index() != owner) return;
          meta.present = entry.valid() ? ~uint64_t{0} : 0;
          full.arrive_expect_tx(entry.valid() ? sizeof(stages_.keys[0]) + sizeof(meta.scales) : 0);
          if (!entry.valid()) return;
          ptx::tma_load_3d(keys, params_.key_map, {0, entry.row, entry.page}, full, policy);
          ptx::tma_load_1d(shared_address(meta.scales), scales, sizeof(meta.scales), full, policy);
        });
      }
    }
    return true;
  }

  __device__ __forceinline__ bool load_with_cp_async(const Request& request, Range tiles, Speculation& speculation) {
    constexpr int kHalf = kWarpSize;
    speculation.wait_for_inputs();
    if (!speculation.confirm_item()) return false;
#pragma unroll 1
    for (int32_t tile = tiles.begin; tile < tiles.end; tile += kProducerWarps) {
      const Entry first = cache_.logical_entry(request.index, tile * kScoreTile + lane_index());
      const Entry second = cache_.logical_entry(request.index, tile * kScoreTile + kHalf + lane_index());
      fill_stage([&](TileMeta& meta, SharedAddress keys, Mbarrier& full) {
        const uint64_t low = copy_keys(cache_, first, keys, shared_address(meta.scales));
        const uint64_t high =
            copy_keys(cache_, second, keys + kHalf * kScoreRowBytes, shared_address(meta.scales + kHalf));
        if (lane_index() == 0) meta.present = high << kHalf | low;
        full.track_cp_async();
        full.arrive_for_warp();
      });
    }
    return true;
  }

  const Params& params_;
  const CacheView& cache_;
  KeyStages<kStages>& stages_;
  PipelineState at_;
  int tile_offset_;  // How many tiles the other producers load before this one's next.
};

}  // namespace sparsemla::gpu::index_scores::sm90
