// Finds which of a team's items are the k best. One pass codes and counts them; the few that share the boundary's
// code are then ranked exactly. If they are many, their range of keys is coded afresh until they are few or all equal.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/cuda/top_k/code_tile.cuh"
#include "backends/cuda/top_k/quickselect.cuh"
#include "backends/cuda/top_k/tally.cuh"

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

}  // namespace sparsemla::gpu::selection
