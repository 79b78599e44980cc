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

  // Each lane looks up the page of one box, 32 boxes ahead, and issues that box's TMA loads when its stage is free.
  // Both ways of loading return false if the item was dropped.
  __device__ __forceinline__ bool load_with_tma(const Request& request, Range tiles, Speculation& speculation) {
    const uint64_t policy = ptx::l2_policy(params_.schedule.rereads_keys(request));
    const int batch_tiles = kWarpSize >> params_.box_shift;
    const int32_t end = min(tiles.end * kScoreTile, cache_.capacity());
    const auto page_id_of = [&](int32_t key) {
      return cache_.page_table + request.index * cache_.table_stride + cache_.page_size.quotient(key);
    };
    int32_t key = (tiles.begin + own_tile() * kProducerWarps) * kScoreTile + first_key_of_box();
    if (key < end) ptx::prefetch_l2(page_id_of(key));
    speculation.wait_for_inputs();
    int32_t page = ptx::load_or(key < end, page_id_of(key), -1);
    if (!speculation.confirm_item()) return false;
    for (; !tiles.empty(); tiles.begin += batch_tiles * kProducerWarps) {
      const int count = min(ceil_div(tiles.size(), kProducerWarps), batch_tiles);
      const Entry entry{cache_.has_page(page) ? page : -1, cache_.page_size.remainder(key)};
      key += batch_tiles * kProducerWarps * kScoreTile;
      page = ptx::load_or(key < end, page_id_of(key), -1);
      load_boxes(entry, count, policy);
    }
    return true;
  }

  // The lane's tile within a batch, and its box within that tile.
  __device__ __forceinline__ int own_tile() const { return lane_index() >> params_.box_shift; }
  __device__ __forceinline__ int first_key_of_box() const { return lane_index() * box_keys() & (kScoreTile - 1); }
  __device__ __forceinline__ int box_keys() const { return kScoreTile >> params_.box_shift; }

  // From a bit for each box of a tile, and for those after it.
  __device__ __forceinline__ uint64_t keys_present(uint32_t missing_boxes) const {
    uint64_t present = ~uint64_t{0};
#pragma unroll 1
    for (uint32_t rest = missing_boxes & ((1U << (1 << params_.box_shift)) - 1); rest != 0; rest &= rest - 1)
      present ^= ~uint64_t{0} >> (kScoreTile - box_keys()) << (__ffs(static_cast<int>(rest)) - 1) * box_keys();
    return present;
  }

  __device__ __forceinline__ void load_boxes(Entry entry, int tiles, uint64_t policy) {
    const std::byte* scales = cache_.row_scales(entry);
    const uint32_t missing = __ballot_sync(kAllLanes, !entry.valid());
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const uint64_t present = keys_present(missing >> (tile << params_.box_shift));
      fill_stage([&](TileMeta& meta, SharedAddress keys, Mbarrier& full) {
        if (own_tile() != tile) return;
        const int first_key = first_key_of_box();
        if (first_key == 0) {
          meta.present = present;
          full.arrive_expect_tx(__popcll(present) * (kScoreRowBytes + sizeof(float)));
        }
        if (!entry.valid()) return;
        ptx::tma_load_3d(keys + first_key * kScoreRowBytes, params_.key_map, {0, entry.row, entry.page}, full, policy);
        ptx::tma_load_1d(shared_address(meta.scales + first_key), scales, box_keys() * sizeof(float), full, policy);
      });
    }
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
