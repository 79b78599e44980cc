// The loaders turn places in a row's list into addresses, decide who sees each key, and start the copies.
// Each warp serves 16 keys of every tile. Its two halves look up two tiles at once.
#pragma once

#include <cstdint>

#include "backends/cuda/common/async_copy.cuh"
#include "backends/cuda/common/attention/storage.cuh"
#include "backends/cuda/common/batch_search.cuh"
#include "backends/cuda/common/warp.cuh"

namespace sparsemla::gpu::attention {

template <class Config, class Shared>
class Loader {
  using Row = typename Config::Row;
  using Header = TileHeader<Config::kTileKeys>;

 public:
  __device__ __forceinline__ Loader(const Params& params, Shared& shared)
      : params_(params), problem_(params.problem), shared_(shared), seat_(take_seat<Config>(params)) {}

  __device__ __forceinline__ void run() {
    const WorkPartition& partition = params_.partition;
    if (!partition.balanced()) prefetch_start(partition.first_item(seat_.team));
    wait_for_earlier_kernels();
    for (WorkItem item = partition.first_item(seat_.team); item; item = partition.next_item(seat_.team, item)) {
      seat_ = take_seat<Config>(params_);
      const Token first = start_item(item);
      const GroupKeys group(problem_, first, item.tokens);
      load_tiles(group, partition.tiles_of(item, group.tiles(Config::kTileKeys)));
    }
    // A block's shared memory must outlive the arrivals that its copies make.
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  struct Candidate {
    int32_t index = -1;
    bool extra = false;
  };

  struct Key {
    Candidate candidate;
    Entry entry;
    uint32_t seen_by = 0;  // If 0, the key is not read and its row is filled with zeros.
  };

  __device__ __forceinline__ int thread() const { return seat_.warp * kWarpSize + seat_.lane; }
  __device__ __forceinline__ int key_in_tile() const { return seat_.warp * kWarpKeys + seat_.lane % kWarpKeys; }
  __device__ __forceinline__ const KeysView& source(bool extra) const { return extra ? problem_.extra : problem_.keys; }

  // Four loads lie between an item and its first keys: its request, its length, its indices and their pages. Guessing
  // that requests are alike and lists full lets them overlap.
  __device__ __forceinline__ int32_t guess_request(const WorkItem& item) const {
    return min(static_cast<int32_t>((static_cast<float>(item.first_row) + 0.5F) * params_.requests_per_row),
               problem_.batch.requests - 1);
  }

  template <class Prefetch>
  __device__ __forceinline__ void prefetch_list(const WorkItem& item, const Prefetch& prefetch) const {
    const int32_t place = item.share.begin * params_.usual_part_keys + thread() % (2 * Config::kTileKeys);
    const bool extra = place >= problem_.keys.columns && problem_.keys.sparse;
    const KeysView& keys = source(extra);
    const int32_t column = extra ? place - problem_.keys.columns : place;
    if (keys.lengths != nullptr) prefetch(keys.lengths + item.first_row);
    if (keys.sparse && column < keys.columns) prefetch(keys.indices.row(item.first_row) + column);
  }

  // While earlier kernels still run.
  __device__ __forceinline__ void prefetch_start(const WorkItem& item) const {
    prefetch_list(item, [](const void* address) { prefetch_to_l2(address); });
    if (!problem_.batch.given() || problem_.batch.requests == 0) return;
    const int32_t request = guess_request(item);
    prefetch_to_l2((thread() == 0 ? problem_.batch.row_offsets : problem_.batch.cache_lengths) + request);
    const CacheView& cache = problem_.keys.cache;
    const int32_t column = item.share.begin * params_.usual_part_pages + thread() * 8;
    if (column < cache.table_width && thread() * 8 < params_.usual_part_pages + 8) {
      prefetch_to_l2(cache.page_table + request * cache.table_stride + column);
    }
  }

  __device__ __forceinline__ Token start_item(const WorkItem& item) const {
    if (!params_.partition.balanced()) prefetch_list(item, [](const void* address) { prefetch_to_l1(address); });
    if (!problem_.batch.given()) return problem_.token(item.first_row);
    if (problem_.batch.requests == 0) return {};
    const Token guessed = BatchView::token_in(problem_.batch.request(guess_request(item)), item.first_row);
    return guessed.request.valid() ? guessed : find_token(problem_.batch, item.first_row);
  }

  // An item without tiles still sends one, empty, to tell the squads that it is over.
  __device__ __forceinline__ void load_tiles(const GroupKeys& group, Range tiles) {
    int32_t tile = tiles.begin;
    Candidate upcoming = read_list(group, tile, tiles.end);
    do {
      const Key key = look_up(group, upcoming);
      const int32_t following = skip_hidden(group, tile + 2, tiles.end);
      upcoming = read_list(group, following, tiles.end);
      const int halves = tile + 1 < tiles.end ? 2 : 1;
#pragma unroll 1
      for (int half = 0; half < halves; ++half) {
        send_tile(group, key, half, half + 1 == halves && following >= tiles.end);
        if (half == 0) prefetch_page_id(group, upcoming);
      }
      tile = following;
    } while (tile < tiles.end);
  }

  // Only a union of masks can hide tiles between the first and the last visible key.
  __device__ __forceinline__ int32_t skip_hidden(const GroupKeys& group, int32_t tile, int32_t end) const {
    if (problem_.mask.term_count == 1) return tile;
    for (; tile < end; tile += kWarpSize) {
      const bool shown = !group.hides(problem_, group.tile(tile + seat_.lane, Config::kTileKeys));
      const uint32_t shown_tiles = __ballot_sync(kAllLanes, shown);
      if (shown_tiles != 0) return tile + __ffs(static_cast<int>(shown_tiles)) - 1;
    }
    return end;
  }

  __device__ __forceinline__ Candidate read_list(const GroupKeys& group, int32_t first_tile, int32_t end) const {
    const int32_t index = first_tile + seat_.lane / kWarpKeys;
    const KeyTile tile = group.tile(index, Config::kTileKeys);
    Candidate candidate{.extra = tile.extra};
    if (index < end && key_in_tile() < tile.places.size()) {
      candidate.index = source(tile.extra).index_at(group.token(0).row(), tile.places.begin + key_in_tile());
    }
    return candidate;
  }

  // Ascending indices reach a new, cold line of the page table about every other tile.
  __device__ __forceinline__ void prefetch_page_id(const GroupKeys& group, const Candidate& candidate) const {
    const KeysView& keys = source(candidate.extra);
    if (keys.physical || candidate.index < 0 || candidate.index >= keys.cache.capacity()) return;
    const CacheView& cache = keys.cache;
    prefetch_to_l2(cache.page_table + group.token(0).request.index * cache.table_stride +
                   cache.page_size.quotient(candidate.index));
  }

  __device__ __forceinline__ Key look_up(const GroupKeys& group, const Candidate& candidate) const {
    Key key{.candidate = candidate};
    if (candidate.index < 0) return key;
    key.entry = source(candidate.extra).entry(group.token(0).request, candidate.index);
    if (key.entry.valid()) key.seen_by = candidate.extra ? 1 : group.seen_by(problem_, candidate.index);
    return key;
  }

  __device__ __forceinline__ void send_tile(const GroupKeys& group, const Key& key, int half, bool last) {
    const bool mine = seat_.lane / kWarpKeys == half;
    const uint32_t wanted = __ballot_sync(kAllLanes, mine && key.seen_by != 0) >> (half * kWarpKeys);
    const bool hidden = __any_sync(kAllLanes, mine && key.seen_by != group.all_tokens());
    const bool biased = problem_.mask.has_bias() && !key.candidate.extra;
    const CacheView& cache = source(key.candidate.extra).cache;
    const Entry entry = key.seen_by != 0 ? key.entry : Entry{0, 0};

    shared_.key_ring.await_free(position_);
    PhaseBarrier& filled = shared_.key_ring.filled[position_.stage];
    const SharedAddress rows =
        shared_address(shared_.key_stage(params_, position_.stage)) + Config::tile_offset(seat_.warp * kWarpKeys, 0);
    const SharedAddress own_row = rows + Config::tile_offset(seat_.lane % kWarpKeys, 0);
    const bool reported = copy_rows(rows, cache.row(entry), half, wanted, filled);
    if (mine) {
#pragma unroll
      for (int offset = 0; offset < Row::kSeparateScaleBytes; offset += 4) {
        copy_async<4>(own_row + Row::kScaleOffset + offset, cache.row_scales(entry) + offset, key.seen_by != 0);
      }
      Header& header = shared_.headers[position_.stage];
      header.seen_by[key_in_tile()] = key.seen_by;
      if (biased) {
        header.indices[key_in_tile()] = key.candidate.index;
        if (key_in_tile() == 0) header.first_position = group.token(0).position();
      }
      if (seat_.lane % kWarpKeys == 0) {
        header.warp_flags[seat_.warp] =
            static_cast<uint8_t>((wanted != 0 ? Header::kSomeKeySeen : 0) | (hidden ? Header::kSomeKeyHidden : 0) |
                                 (biased ? Header::kBiased : 0) | (last ? Header::kLastOfItem : 0));
      }
    }
    if (!reported || Row::kSeparateScaleBytes > 0) filled.hold_for_copies();
    filled.arrive_for_warp();
    position_.advance(params_.key_stages);
  }

  // Returns whether the copies report to `filled` by themselves.
  __device__ __forceinline__ bool copy_rows(SharedAddress rows, const std::byte* own_row, int half, uint32_t wanted,
                                            PhaseBarrier& filled) const {
    if (!params_.rows_aligned) {
      copy_unaligned_rows(rows, own_row, half, wanted);
      return false;
    }
    if constexpr (Config::kBulkCopies) {
      // The copy engine cannot write the zeros of a key that nobody sees.
      if (wanted == (1U << kWarpKeys) - 1) {
        Config::Arch::template copy_rows<Row>(rows, own_row, half * kWarpKeys, filled);
        return true;
      }
    }
    copy_aligned_rows(rows, own_row, half, wanted);
    return false;
  }

  __device__ __forceinline__ void copy_aligned_rows(SharedAddress rows, const std::byte* own_row, int half,
                                                    uint32_t wanted) const {
    // Where rows are whole cache lines, 8 lanes a row leave none idle. Otherwise fewer, longer runs split fewer
    // sectors.
    constexpr int kRowLanes = Row::kCopiedBytes % 128 == 0 ? 8 : kWarpSize;
    const int lane_offset = seat_.lane % kRowLanes * 16;
#pragma unroll 4
    for (int first = 0; first < kWarpKeys; first += kWarpSize / kRowLanes) {
      const int row = first + seat_.lane / kRowLanes;
      const std::byte* from = pointer_of_lane(own_row, half * kWarpKeys + row) + lane_offset;
      const SharedAddress to = rows + Config::tile_offset(row, lane_offset);
#pragma unroll
      for (int offset = 0; offset < Row::kCopiedBytes; offset += kRowLanes * 16) {
        if (offset + kRowLanes * 16 <= Row::kCopiedBytes || offset + lane_offset < Row::kCopiedBytes) {
          copy_async<16>(to + Config::tile_offset(0, offset), from + offset, ((wanted >> row) & 1) != 0);
        }
      }
    }
  }

  __device__ __forceinline__ void copy_unaligned_rows(SharedAddress rows, const std::byte* own_row, int half,
                                                      uint32_t wanted) const {
#pragma unroll 1
    for (int row = 0; row < kWarpKeys; ++row) {
      const std::byte* from = pointer_of_lane(own_row, half * kWarpKeys + row);
#pragma unroll 1
      for (int offset = seat_.lane * 4; offset < Row::kCopiedBytes; offset += kWarpSize * 4) {
        copy_async<4>(rows + Config::tile_offset(row, offset), from + offset, ((wanted >> row) & 1) != 0);
      }
    }
  }

  const Params& params_;
  const AttentionProblem& problem_;
  Shared& shared_;
  Seat seat_;
  RingPosition position_;
};

}  // namespace sparsemla::gpu::attention
