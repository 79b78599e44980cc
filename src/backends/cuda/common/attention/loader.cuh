// The loaders turn places in a row's list into addresses, decide who sees each key, and start the copies.
// Each warp serves 16 keys of every tile, and its two halves a *pair* of tiles. A pair's indices are read two pairs
// before it is sent and its page ids one, so that the copies never wait for either.
#pragma once

#include <cstdint>

#include "backends/cuda/common/attention/first_loads.cuh"
#include "backends/cuda/common/attention/row_copies.cuh"
#include "backends/cuda/common/attention/storage.cuh"

namespace sparsemla::gpu::attention {

template <class Config, class Sender>
class Loader {
  using Header = TileHeader<Config::kTileKeys>;

 public:
  __device__ __forceinline__ Loader(const Params& params, const Sender& sender)
      : params_(params), problem_(params.problem), sender_(sender), seat_(take_seat<Config>(params)) {}

  __device__ __forceinline__ void run() {
    const WorkPartition& partition = params_.partition;
    if (partition.balanced()) wait_for_earlier_kernels();
    WorkItem item = partition.first_item(seat_.team);
    await_first_loads(item);
    for (; item; item = partition.next_item(seat_.team, item)) {
      const GroupKeys group(problem_, first_token(params_, item), item.tokens);
      load_tiles(group, partition.tiles_of(item, group.tiles(Config::kTileKeys)));
    }
    // A block's shared memory must outlive the arrivals that its copies make.
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  static constexpr int32_t kNoTile = -1;

  // A lane's key of the pair that starts at `tile`, in the three steps of its look-up.
  struct Listed {
    int32_t tile = kNoTile;
    int32_t index = -1;
    bool extra = false;
  };

  struct Paged : Listed {
    Entry unchecked;
  };

  struct Key : Listed {
    RowPlace place;
    uint32_t seen_by;  // If 0, the key is not read and its row is filled with zeros.
  };

  __device__ __forceinline__ int key_in_tile() const { return seat_.warp * kWarpKeys + seat_.lane % kWarpKeys; }
  __device__ __forceinline__ const KeysView& source(bool extra) const { return extra ? problem_.extra : problem_.keys; }

  // Brings the guessed words to L2 while earlier kernels still run, waits for those, and then brings the words to L1.
  // Only a copy does that without a wait for its result.
  __device__ __forceinline__ void await_first_loads(const WorkItem& item) const {
    const bool guesses = params_.guesses_first_loads && item && seat_.warp == 0;
    const int32_t* guess = guesses ? guess_first_load(params_, item, seat_.lane) : nullptr;
    if (guess != nullptr) prefetch_to_l2(guess);
    wait_unless_rehearsing(seat_);
    if (guess != nullptr) copy_async<4>(shared_address(sender_.spare_words() + seat_.lane), guess);
  }

  // An item without tiles still sends one, empty, to tell the squads that it is over.
  __device__ __forceinline__ void load_tiles(const GroupKeys& group, Range tiles) {
    Listed listed = read_list(group, tiles.begin, tiles.end);
    Paged paged;
    do {
      const Key key = check(group, paged);
      paged = read_page_id(group, listed);
      listed = read_list(group, skip_hidden(group, listed.tile + 2, tiles.end), tiles.end);
      if (key.tile == kNoTile) continue;
      const bool last = paged.tile >= tiles.end;
      send_pair(group, key, key.tile + 1 < tiles.end ? 2 : 1, last);
      if (last) return;
    } while (true);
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

  __device__ __forceinline__ Listed read_list(const GroupKeys& group, int32_t first_tile, int32_t end) const {
    const int32_t own_tile = first_tile + seat_.lane / kWarpKeys;
    const KeyTile tile = group.tile(own_tile, Config::kTileKeys);
    const KeysView& keys = source(tile.extra);
    const bool present = (own_tile < end) & (key_in_tile() < tile.places.end - tile.places.begin);
    const int32_t place = present ? tile.places.begin + key_in_tile() : -1;
    return {first_tile, load_or(present & keys.sparse, keys.indices.row(group.token(0).row()) + place, place),
            tile.extra};
  }

  __device__ __forceinline__ Paged read_page_id(const GroupKeys& group, const Listed& listed) const {
    const KeysView& keys = source(listed.extra);
    const CacheView& cache = keys.cache;
    const Request request = group.token(0).request;
    const int32_t slots = cache.slots();
    const int32_t logical_limit = keys.index_limit(request);
    const bool inside = (listed.index >= 0) & (listed.index < (keys.physical ? slots : logical_limit));
    const int32_t index = inside ? listed.index : 0;
    const int32_t column = cache.page_size.quotient(index);
    const int32_t* page_id = cache.page_table + request.index * cache.table_stride + column;
    return {listed,
            {load_or(inside & !keys.physical, page_id, inside ? column : -1), cache.page_size.remainder(index)}};
  }

  __device__ __forceinline__ Key check(const GroupKeys& group, const Paged& paged) const {
    const CacheView& cache = source(paged.extra).cache;
    const bool valid = cache.has_page(paged.unchecked.page);
    const Entry entry{valid ? paged.unchecked.page : 0, paged.unchecked.row};
    const uint32_t seen_by = valid & !paged.extra ? group.seen_by(problem_, paged.index) : valid;
    return {paged, {entry, paged.extra, cache.row(entry), cache.row_scales(entry)}, seen_by};
  }

  __device__ __forceinline__ void send_pair(const GroupKeys& group, const Key& key, int tiles, bool last) {
    const int own_first_lane = seat_.lane & kWarpKeys;
    const uint32_t wanted = __ballot_sync(kAllLanes, key.seen_by != 0);
    const uint32_t hidden = __ballot_sync(kAllLanes, key.seen_by != group.all_tokens());
    const bool biased = problem_.mask.has_bias() & !key.extra;
    const bool shown = (((wanted >> own_first_lane) & kAllWarpKeys) != 0) | (seat_.team == kRehearsingTeam);
    const uint32_t flags = (shown ? Header::kSomeKeySeen : 0) |
                           (((hidden >> own_first_lane) & kAllWarpKeys) != 0 ? Header::kSomeKeyHidden : 0) |
                           (biased ? Header::kBiased : 0) |
                           (last & (own_first_lane == (tiles - 1) * kWarpKeys) ? Header::kLastOfItem : 0);
#pragma unroll 1
    for (int first_lane = 0; first_lane < tiles * kWarpKeys; first_lane += kWarpKeys) {
      sender_.send(seat_, {key.place, first_lane, (wanted >> first_lane) & kAllWarpKeys},
                   [&](Header& header, uint32_t more_flags) { describe(header, group, key, flags | more_flags); });
    }
  }

  // By the 16 lanes whose keys are in the tile.
  __device__ __forceinline__ void describe(Header& header, const GroupKeys& group, const Key& key,
                                           uint32_t flags) const {
    header.seen_by[key_in_tile()] = key.seen_by;
    header.indices[key_in_tile()] = key.index;
    if (seat_.lane % kWarpKeys == 0) header.warp_flags[seat_.warp] = static_cast<uint8_t>(flags);
    if (key_in_tile() == 0) header.first_position = group.token(0).position();
  }

  const Params& params_;
  const AttentionProblem& problem_;
  Sender sender_;
  const Seat seat_;
};

}  // namespace sparsemla::gpu::attention
