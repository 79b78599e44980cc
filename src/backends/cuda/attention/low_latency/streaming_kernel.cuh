// The low-latency kernel's arithmetic for many rows, so that batch_invariant can use that kernel for few. A CTA takes
// several splits of a row in turn, through a ring of one split's tiles, and stores the same partials.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/low_latency/kernel.cuh"

namespace sparsemla::gpu::attention::low_latency {

// For the producer warps. Each lane has one key of every split, and looks it up in three steps, a tile apart, so that
// the warp waits for none of them.
template <class Shape>
class KeyStream {
 public:
  __device__ __forceinline__ KeyStream(const Params& params, Storage<Shape>& shared, const ThreadCoord& coord)
      : params_(params), keys_(params.problem.keys), shared_(shared), coord_(coord) {}

  // Starts the first two tiles.
  __device__ __forceinline__ void begin(int32_t split) {
    ptx::pdl_wait();
    lists_ = RowLists(params_, own_row(params_));
    if (threadIdx.x == 0) shared_.overruns = keys_.overruns(lists_.token(0));
    read_index(split);
    read_page_id();
    locate();
    start(0);
    start(1);
  }

  // Once `tile` has arrived, starts the tile after the next. Every warp is done with that stage.
  __device__ __forceinline__ void advance(int32_t split, int tile, bool is_last_split) {
    if (tile == 0) read_index(split + 1);
    if (tile == 1) read_page_id();
    if (tile == 2) locate();
    if (tile < 2 || !is_last_split) start((tile + 2) % kMostTiles);
  }

 private:
  __device__ __forceinline__ int own_key() const { return key_in_split(coord_); }

  __device__ __forceinline__ void read_index(int32_t split) {
    const Range places = lists_.tile(params_.problem, split, kMostSplitKeys).places;
    index_ =
        ptx::load_or(own_key() < places.size(), keys_.indices.row(own_row(params_)) + places.begin + own_key(), -1);
  }

  __device__ __forceinline__ void read_page_id() {
    const Request request = lists_.token(0).request;
    entry_ = read_entry(keys_, request, index_,
                        names_a_key(keys_, request, index_) & (lists_.seen_by(params_.problem, index_) != 0));
  }

  __device__ __forceinline__ void locate() {
    load_.from = keys_.cache.has_page(entry_.page) ? keys_.cache.row(entry_) : nullptr;
  }

  __device__ __forceinline__ void start(int tile) const {
    const bool seen = load_.from != nullptr;
    const uint32_t all_seen = __ballot_sync(kAllLanes, seen);
    if (coord_.lane / kProducerKeys == tile) {
      if (__builtin_expect(!seen, 0)) clear_row(shared_, own_key());
      if (coord_.lane % kProducerKeys == 0)
        shared_.seen[tile][coord_.warp] = static_cast<uint8_t>(all_seen >> coord_.lane);
      shared_.full[tile].arrive_expect_tx(seen ? Shape::Row::kCopiedBytes : 0);
    }
    load_.start_if_in(tile, shared_, coord_);
  }

  const Params& params_;
  const KeysView& keys_;
  Storage<Shape>& shared_;
  const ThreadCoord& coord_;
  RowLists lists_;
  int32_t index_ = -1;
  Entry entry_;
  LaterLoad<Shape> load_;
};

template <class Shape>
__global__ void __launch_bounds__(kThreads, 1)
    streaming_attention_kernel(const __grid_constant__ Params params, int32_t cta_splits) {
  auto& shared = shared_storage<Storage<Shape>>();
  const ThreadCoord coord = start_cta(shared);
  const int32_t first = own_split() * cta_splits;
  const int32_t end = min(first + cta_splits, params.partition.row_partials);
  KeyStream<Shape> stream(params, shared, coord);
  coord.warp < kProducerWarps ? stream.begin(first) : stage_queries(params, shared, coord);
  __syncthreads();
#pragma unroll 1
  for (int32_t split = first; split < end; ++split) {
    Mainloop<Shape> steps(params, shared, coord);
#pragma unroll 1
    for (int tile = 0; tile < kMostTiles; ++tile) {
      shared.full[tile].wait((split - first) % 2);
      if (coord.warp < kProducerWarps) stream.advance(split, tile, split + 1 == end);
      // A tile without keys would change no bit.
      if (__any_sync(kAllLanes, shared.overruns | (shared.seen[tile][coord.lane % kProducerWarps] != 0))) {
        add_tile(steps, shared, coord, tile, kTileKeys);
      } else {
        WarpsBarrier::sync();
      }
    }
    store_split(params, steps, split);
  }
}

template <class Traits, class Row>
Status launch_streaming(const Launch& launch, const Params& params, const LowLatencyPlan& plan) {
  using Shape = Config<Traits, Row, kMostQRows>;
  const Grid grid{dim3(ceil_div(plan.splits, plan.cta_splits), 1, plan.rows.size()), kThreads,
                  static_cast<int>(sizeof(Storage<Shape>)) + kMostSplitKeys * Row::kStride};
  return launch_kernel<streaming_attention_kernel<Shape>>(launch, grid, params, plan.cta_splits);
}

}  // namespace sparsemla::gpu::attention::low_latency
