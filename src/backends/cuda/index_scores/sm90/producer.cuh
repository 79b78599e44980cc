// The warps that stream keys into the ring.
#pragma once

#include <cstdint>

#include "backends/cuda/index_scores/copy_keys.cuh"
#include "backends/cuda/index_scores/sm90/storage.cuh"
#include "backends/cuda/primitives/pipeline.cuh"
#include "backends/cuda/ptx/cp_async.cuh"
#include "backends/cuda/ptx/memory.cuh"
#include "backends/cuda/ptx/tma.cuh"

namespace sparsemla::gpu::sm90::scores {

// The loaders fill the stages by turns.
template <int kStages>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Params& params, KeyRing<kStages>& ring, int warp)
      : params_(params), cache_(params.job.scoring.cache), ring_(ring), at_{static_cast<uint32_t>(warp)}, turn_(warp) {}

  __device__ __forceinline__ void load(const gpu::ScoreItem& item, Gate& gate) {
    const Range own_tiles{item.tiles.begin + turn_, item.tiles.end};
    if (params_.mapped ? load_boxes(item.request, own_tiles, gate) : load_rows(item.request, own_tiles, gate)) {
      turn_ = (turn_ + kLoaderWarps - item.tiles.size() % kLoaderWarps) % kLoaderWarps;
    }
  }

 private:
  template <class Fill>
  __device__ __forceinline__ void fill_stage(Fill fill) {
    ring_.barriers.producer_acquire(at_);
    __syncwarp();
    fill(ring_.notes[at_.stage], gpu::shared_address(ring_.keys[at_.stage]), ring_.barriers.full[at_.stage]);
    KeyRing<kStages>::advance(at_, kLoaderWarps);
  }

  // For a tile that begins within the capacity.
  __device__ __forceinline__ const int32_t* page_id_of(const Request& request, int32_t tile) const {
    return cache_.page_table + request.index * cache_.table_stride + cache_.page_size.quotient(tile * gpu::kScoreTile);
  }

  // Each lane looks up one tile's page, a batch ahead, and starts that tile's copies when its turn comes. Both ways of
  // loading return whether the gate admitted the item.
  __device__ __forceinline__ bool load_boxes(const Request& request, Range tiles, Gate& gate) {
    const uint64_t policy = ptx::l2_policy(params_.schedule.rereads_keys(request));
    constexpr int kBatchTiles = gpu::kWarpSize * kLoaderWarps;
    const auto page_of = [&](int32_t tile) {
      return ptx::load_or(tile < tiles.end, page_id_of(request, min(tile, tiles.end - 1)), -1);
    };
    int32_t tile = tiles.begin + gpu::lane_index() * kLoaderWarps;
    if (tile < tiles.end) ptx::prefetch_l2(page_id_of(request, tile));
    gate.await_inputs();
    int32_t page = page_of(tile);
    if (!gate.admits_item()) return false;
    for (; !tiles.empty(); tiles.begin += kBatchTiles) {
      const int count = min(ceil_div(tiles.size(), kLoaderWarps), gpu::kWarpSize);
      const int32_t key = min(tile, tiles.end - 1) * gpu::kScoreTile;
      const Entry entry{cache_.has_page(page) ? page : -1, cache_.page_size.remainder(key)};
      tile += kBatchTiles;
      page = page_of(tile);
      const std::byte* scales = cache_.row_scales(entry);
#pragma unroll 1
      for (int owner = 0; owner < count; ++owner) {
        fill_stage([&](TileNote& note, gpu::SharedAddress keys, gpu::Mbarrier& full) {
          if (gpu::lane_index() != owner) return;
          note.present = entry.valid() ? ~uint64_t{0} : 0;
          full.arrive_expect_tx(entry.valid() ? sizeof(ring_.keys[0]) + sizeof(note.scales) : 0);
          if (!entry.valid()) return;
          ptx::tma_load_3d(keys, params_.key_map, {0, entry.row, entry.page}, full, policy);
          ptx::tma_load_1d(gpu::shared_address(note.scales), scales, sizeof(note.scales), full, policy);
        });
      }
    }
    return true;
  }

  __device__ __forceinline__ bool load_rows(const Request& request, Range tiles, Gate& gate) {
    constexpr int kHalf = gpu::kWarpSize;
    gate.await_inputs();
    if (!gate.admits_item()) return false;
#pragma unroll 1
    for (int32_t tile = tiles.begin; tile < tiles.end; tile += kLoaderWarps) {
      const Entry first = cache_.logical_entry(request.index, tile * gpu::kScoreTile + gpu::lane_index());
      const Entry second = cache_.logical_entry(request.index, tile * gpu::kScoreTile + kHalf + gpu::lane_index());
      fill_stage([&](TileNote& note, gpu::SharedAddress keys, gpu::Mbarrier& full) {
        const uint64_t low = gpu::copy_keys(cache_, first, keys, gpu::shared_address(note.scales));
        const uint64_t high = gpu::copy_keys(cache_, second, keys + kHalf * gpu::kScoreRowBytes,
                                             gpu::shared_address(note.scales + kHalf));
        if (gpu::lane_index() == 0) note.present = high << kHalf | low;
        full.track_cp_async();
        full.arrive_for_warp();
      });
    }
    return true;
  }

  const Params& params_;
  const CacheView& cache_;
  KeyRing<kStages>& ring_;
  gpu::PipelineState at_;
  int turn_;  // How many stages other warps fill before this one's next.
};

}  // namespace sparsemla::gpu::sm90::scores
