// Finds which of a team's items are the k best. One pass codes and counts them; the few that share the boundary's
// code are then ranked exactly. If they are many, their range of keys is coded afresh until they are few or all equal.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/ptx/shared_memory.cuh"
#include "backends/cuda/top_k/bin_tile.cuh"
#include "backends/cuda/top_k/entries.cuh"
#include "backends/cuda/top_k/histogram.cuh"
#include "backends/cuda/top_k/items.cuh"

namespace sparsemla::gpu::selection {

// A thread block keeps its items with higher codes than `code`, and its first `ties` with that code.
struct Cut {
  uint32_t code = 0;
  int32_t ties = 0;
  int32_t first = 0;  // How many items the lower ranks keep.
  int32_t total = 0;  // How many the team keeps.
};

template <class Key>
struct SearchStorage {
  Tally tally;
  Sample sample;
  Mailbox mailbox;
  Quickselect<EntryOf<Key>> boundary;             // The team's items with the boundary's code.
  int32_t listed[decltype(boundary)::kCapacity];  // This block's, and later those of them that are kept.
  struct alignas(16) Counts {
    int32_t listed, lifted, kept_before, kept;
  } counts;
  std::conditional_t<sizeof(Key) == 4, unsigned, unsigned long long> lowest, highest;  // The types that atomics take.
  KeyCoder<Key> key_coder;
  Key team_lowest, team_highest;

  // By one thread, before a team barrier.
  __device__ void open() {
    tally.open();
    mailbox.open();
  }
};

__device__ __forceinline__ void await_input() {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
}

// All threads of the team call everything. A team barrier separates two searches.
template <class Items>
class Search {
 public:
  using Element = typename Items::Element;
  using Key = typename Items::Key;

  // A caller that has awaited the items may have a `guess` of its own.
  __device__ Search(const CodeTile<Items>& tile, SearchStorage<Key>& shared, LinearCoder guess = {})
      : tile_(tile), shared_(shared), linear_(guess) {}

  __device__ Cut keep_all() {
    await_input();
    linear_ = LinearCoder::of_everything();
    coded_ = false;
    lifted_ = 0;
    return {};
  }

  // The team has `count` items, and 0 < wanted < count. A second search keeps the first one's guess.
  __device__ Cut find_cut(const Cluster& team, int32_t count, int32_t wanted) {
    count_by_guess(fminf(__fdividef(static_cast<float>(wanted), static_cast<float>(count)), 1));
    for (;;) {
      const Boundary boundary = shared_.tally.find_boundary(team, tile_.items().present.size(), wanted, tallies_++);
      const int32_t missing = wanted - boundary.above;
      if (boundary.inside <= shared_.boundary.kCapacity) return rank_boundary(team, boundary, missing);

      const auto [lowest, highest] = range_of_keys(team, boundary.code);
      if (lowest > highest) return {.first = boundary.above_before, .total = boundary.above};
      if (lowest == highest && boundary.code > 0) {
        return {boundary.code, max(missing - boundary.inside_before, 0),
                boundary.above_before + min(missing, boundary.inside_before), wanted};
      }
      count_by_keys(KeyCoder<Key>::of_range(lowest, highest));
    }
  }

  // Makes the tile's codes readable, with those of the kept items lifted above the boundary's.
  __device__ void recall(int32_t first, uint32_t boundary_code) const {
    if (coded_) return;
    __syncthreads();
    const auto code_of = [&](const Element& element) {
      return by_keys_ ? shared_.key_coder.code(tile_.items().key(element)) : linear_.code(tile_.items().rough(element));
    };
    tile_.encode_singly(first, code_of, [](uint32_t) {});
    __syncthreads();
    if (lifted_ == 0) return;
#pragma unroll 1
    for (uint32_t index = threadIdx.x; index < lifted_; index += kThreads)
      lift(shared_.listed[index] - first, boundary_code);
    __syncthreads();
  }

 private:
  static constexpr int kRankShift = 25;  // An entry's number is its rank above its item.

  struct KeyRange {
    Key lowest;
    Key highest;
  };

  __device__ void count_by_guess(float kept) {
    const bool guesses = linear_.scale == 0;
    shared_.tally.clear();
    if (threadIdx.x == 0) shared_.counts = {};
    Element sampled{};
    if (guesses) {
      await_input();
      sampled = tile_.items().sample(Sample::fraction());
    }
    by_keys_ = false;
    coded_ = tile_.holds_all();
    lifted_ = 0;
    int32_t first = 0;
    const auto get_coder = [&] {
      if (first > 0) return linear_;
      if (guesses) return linear_ = shared_.sample.coder_for(tile_.items().rough(sampled), kept);
      __syncthreads();
      return linear_;
    };
    do {
      tile_.encode(first, get_coder, [&](uint32_t code) { shared_.tally.count(code); });
      first += kTileItems;
    } while (first < tile_.end());
  }

  __device__ void count_by_keys(const KeyCoder<Key>& coder) {
    by_keys_ = true;
    if (threadIdx.x == 0) shared_.key_coder = coder;
    const auto code_of = [&](const Element& element) { return coder.code(tile_.items().key(element)); };
    for (int32_t first = 0; first < tile_.end(); first += kTileItems) {
      tile_.encode_singly(first, code_of, [&](uint32_t code) { shared_.tally.count(code); });
    }
  }

  // Of the team's competing items with this code. Without any, lowest > highest.
  __device__ KeyRange range_of_keys(const Cluster& team, uint32_t code) const {
    KeyRange range{~Key{0}, 0};
    shared_.tally.clear();
    if (threadIdx.x == 0) shared_.lowest = range.lowest, shared_.highest = range.highest;
    for (int32_t first = 0; first < tile_.end(); first += kTileItems) {
      recall(first, code);
      tile_.for_each(first, [&](int32_t offset, const Element& element, bool) {
        const Key key = tile_.items().key(element);
        const bool counts = (tile_.code(offset) == code) & (max(key, Key{Items::kLowestCompeting}) == key);
        range = {min(range.lowest, counts ? key : range.lowest), max(range.highest, counts ? key : 0)};
      });
    }
    __syncthreads();
    range = {warp_min(range.lowest), warp_max(range.highest)};
    if (lane_index() == 0) atomicMin(&shared_.lowest, range.lowest), atomicMax(&shared_.highest, range.highest);
    team.sync_shared();
    if (warp_index() == 0) {
      const SearchStorage<Key>& other = *team.shared_of(lane_index() % team.size, &shared_);
      shared_.team_lowest = warp_min(static_cast<Key>(other.lowest));
      shared_.team_highest = warp_max(static_cast<Key>(other.highest));
    }
    team.sync_shared();
    return {shared_.team_lowest, shared_.team_highest};
  }

  // Gives every block the team's items with the boundary's code.
  __device__ void gather_boundary(const Cluster& team, const Boundary& boundary) {
    for (int32_t first = 0; first < tile_.end(); first += kTileItems) {
      recall(first, boundary.code);
      const Marks marks = tile_.mark_equal(first, boundary.code);
      if (marks.count() > 0) marks.list(first, shared_.listed + atomicAdd(&shared_.counts.listed, marks.count()));
    }
    __syncthreads();
    const int rank_bits = 31 - __clz(team.size);
#pragma unroll 1
    for (int32_t index = threadIdx.x >> rank_bits; index < boundary.inside_here; index += kThreads >> rank_bits) {
      const int32_t item = shared_.listed[index];
      const auto entry = make_entry(tile_.items().key(tile_.items().load(item)), team.rank << kRankShift | item);
      shared_.mailbox.send(team, threadIdx.x & (team.size - 1),
                           shared_.boundary.entries() + boundary.inside_before + index, entry);
    }
    shared_.mailbox.await(team, boundary.inside * sizeof(EntryOf<Key>), gathers_++);
  }

  __device__ Cut rank_boundary(const Cluster& team, const Boundary& boundary, int32_t missing) {
    shared_.boundary.clear();
    gather_boundary(team, boundary);
    shared_.boundary.take_largest(boundary.inside, missing, kLowestEntry<Items>, [&](EntryOf<Key> entry) {
      const int32_t item = number_of(entry) - (team.rank << kRankShift);
      atomicAdd(&shared_.counts.kept, 1);
      if (item < 0) atomicAdd(&shared_.counts.kept_before, 1);
      if (item < 0 || item >= 1 << kRankShift) return;
      if (coded_) return lift(item, boundary.code);
      shared_.listed[atomicAdd(&shared_.counts.lifted, 1)] = item;
    });
    __syncthreads();
    const auto counts = shared_.counts;
    lifted_ = counts.lifted;
    return {.code = boundary.code,
            .first = boundary.above_before + counts.kept_before,
            .total = boundary.above + counts.kept};
  }

  __device__ void lift(uint32_t offset, uint32_t boundary_code) const {
    if (offset < kTileItems) tile_.code(offset) = static_cast<uint8_t>(boundary_code + 1);
  }

  const CodeTile<Items>& tile_;
  SearchStorage<Key>& shared_;
  LinearCoder linear_;
  uint32_t by_keys_ : 1 = 0;  // Which of the two made the codes.
  uint32_t coded_ : 1 = 0;    // The tile holds the codes of all items.
  uint32_t lifted_ : 11 = 0;
  uint32_t tallies_ : 8 = 0;
  uint32_t gathers_ : 8 = 0;
};

// What a thread block keeps of one tile: results `first` to `first + count` of the row.
struct Kept {
  int32_t first;
  int32_t count;
  int32_t tile_first;
  const uint16_t* offsets;

  __device__ int32_t item(int32_t index) const { return tile_first + offsets[index]; }
};

// It lives in shared memory. A barrier separates two scans.
class BlockScan {
 public:
  // Returns the sum over the lower threads of the block.
  __device__ int32_t before(int32_t mine, int32_t& total) {
    const int32_t through_mine = warp_prefix_sum(mine);
    if (lane_index() == kWarpSize - 1) warp_sums_[warp_index()] = through_mine;
    __syncthreads();
    const int32_t sum = lane_index() < kThreads / kWarpSize ? warp_sums_[lane_index()] : 0;
    total = warp_sum(sum);
    return warp_sum(lane_index() < warp_index() ? sum : 0) + through_mine - mine;
  }

 private:
  int32_t warp_sums_[kThreads / kWarpSize];
};

// Adds the block's first `ties` tied items to `kept`, and returns how many ties are left for the next tile.
__device__ __forceinline__ int32_t keep_ties(const Marks& tied, int32_t ties, BlockScan& scan, Marks& kept) {
  int32_t total = 0;
  const int32_t allowed = ties - scan.before(tied.count(), total);
  __syncthreads();
  uint64_t bits = allowed > 0 ? uint64_t{tied.high} << 32 | tied.low : 0;
  while (bits != 0 && __popcll(bits) > allowed) bits &= ~(uint64_t{1} << (63 - __clzll(static_cast<long long>(bits))));
  kept.low |= static_cast<uint32_t>(bits);
  kept.high |= static_cast<uint32_t>(bits >> 32);
  return max(ties - total, 0);
}

// All threads call `sink(Kept)` once a tile. Returns how many items this rank and the lower ones keep.
template <class Items, class Sink>
__device__ int32_t compact(const CodeTile<Items>& tile, const Search<Items>& search, Cut cut, BlockScan& scan,
                           const Sink& sink) {
#pragma unroll 1
  for (int32_t first = 0; first < tile.end(); first += kTileItems) {
    search.recall(first, cut.code);
    Marks kept = tile.mark_above(first, cut.code);
    if (cut.ties > 0) cut.ties = keep_ties(tile.mark_equal(first, cut.code), cut.ties, scan, kept);
    int32_t count = 0;
    kept.list(0, tile.staging() + scan.before(kept.count(), count));
    __syncthreads();
    sink(Kept{cut.first, count, first, tile.staging()});
    cut.first += count;
  }
  return cut.first;
}

inline Grid grid_for(const Plan& plan, int32_t rows) {
  return {dim3(static_cast<unsigned>(rows * plan.team_size)), kThreads, plan.shared_bytes, plan.team_size};
}

// All threads of a cluster construct one and call one of its `select`s. Short rows are left to rank 0, and the other
// blocks retire. It awaits earlier kernels itself, as late as it can.
// A sink is called by all threads of a block as `sink(items, Kept)`.
template <class Key>
class Selector {
 public:
  // It touches no global memory.
  __device__ explicit Selector(const Plan& plan, Cluster team = Cluster::current())
      : plan_(plan), shared_(pinned_shared_storage<Storage>()), team_(team) {
    if (team_.alone()) return;
    if (threadIdx.x == 0) shared_.search.open();
    team_.sync_shared();
  }

  // The blocks that still work on the row.
  __device__ const Cluster& team() const { return team_; }
  __device__ bool retired() const { return team_.rank >= team_.size; }

  // After `select`, one block finishes the row. Only that block gets the number of all results.
  __device__ bool finishes_row() const { return team_.is_last(); }

  // After `select` on a row: how many results the whole team has.
  __device__ int32_t total() const { return total_; }

  // Free after `select` and a barrier.
  __device__ BlockScan& scan() const { return shared_.scan; }

  // Null if the plan has none.
  __device__ std::byte* sort_memory() const {
    return plan_.shared_bytes > plan_.sort_offset ? shared_at(plan_.sort_offset) : nullptr;
  }

  // kTileItems bytes that are free after `select` and a team barrier.
  __device__ std::byte* spare_memory() const { return shared_at(kTileOffset); }

  // `share_of(team)` gives this block's part of `count` items.
  template <class ShareOf, class Sink>
  __device__ int32_t select(int32_t count, int32_t wanted, const ShareOf& share_of, const Sink& sink) {
    if (count <= max(wanted, kMaxItemsAlone)) team_.size = 1;
    if (retired() || wanted == 0) return 0;
    const auto items = share_of(team_);
    const CodeTile tile(items, shared_at(kTileOffset));
    Search search(tile, shared_.search);
    const Cut cut = count <= wanted ? search.keep_all() : search.find_cut(team_, count, wanted);
    return compact(tile, search, cut, shared_.scan, [&](const Kept& kept) { sink(items, kept); });
  }

  // `maxima` is optional and holds the best value of each group.
  template <class T, class Sink>
  __device__ int32_t select(const Row<T>& row, const T* maxima, Order<T> order, int32_t wanted, const Sink& sink,
                            LinearCoder guess = {}) {
    const int32_t columns = row.columns.size();
    bool by_groups = maxima != nullptr && searches_by_groups(columns, wanted, team_.size);
    const Row<T> searched = by_groups ? Row<T>{maxima, row.groups()} : row;
    if (columns <= max(wanted, kMaxItemsAlone)) team_.size = 1;
    RowItems<T> items = RowItems<T>::of_columns(searched, order, team_, group_list());
    const CodeTile tile(items, shared_at(kTileOffset));
    Search search(tile, shared_.search, guess);
    if (retired() || wanted == 0) {
      await_input();
      return 0;
    }

    // Both rounds run the same instructions, which the second then finds in the cache.
    for (;; by_groups = false) {
      const Cut cut = columns <= wanted ? search.keep_all() : search.find_cut(team_, items.row.columns.size(), wanted);
      const int32_t results = compact(tile, search, cut, shared_.scan, [&](const Kept& kept) {
        if (by_groups) return list_groups(items, kept, cut.total);
        sink(items, kept);
      });
      total_ = team_.alone() ? results : cut.total;
      if (!by_groups || cut.total == 0) return results;
      team_.sync();
      items = RowItems<T>::of_groups(row, order, team_, group_list(), cut.total);
    }
  }

 private:
  struct Storage {
    SearchStorage<Key> search;
    BlockScan scan;
  };
  static_assert(sizeof(Storage) + 512 <= kTileOffset);

  __device__ std::byte* shared_at(int32_t offset) const { return reinterpret_cast<std::byte*>(&shared_) + offset; }
  __device__ int32_t* group_list() const { return reinterpret_cast<int32_t*>(shared_at(kListOffset)); }

  // Hands each kept group to the block that will search it.
  template <class T>
  __device__ void list_groups(const RowItems<T>& maxima, const Kept& kept, int32_t total) const {
    const auto share = static_cast<uint32_t>(share_size(total * kGroupColumns, team_)) / kGroupColumns;
#pragma unroll 1
    for (int32_t index = threadIdx.x; index < kept.count; index += kThreads) {
      const auto place = static_cast<uint32_t>(kept.first + index);
      const uint32_t rank = team_.alone() ? 0 : place / share;
      team_.shared_of(rank, group_list())[place - rank * share] = maxima.first_column + kept.item(index);
    }
  }

  const Plan& plan_;
  Storage& shared_;
  Cluster team_;
  int32_t total_ = 0;
};

}  // namespace sparsemla::gpu::selection
