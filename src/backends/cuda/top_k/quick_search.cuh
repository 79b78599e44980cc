// The search for the usual row of scores: one whose codes fit its team, and that has few ties at its last wanted score.
// A block runs each instruction about once, from a cold cache, so this is one short, straight path.
// It gives up on any other row before it has written a result, and leaves that to the Selector.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/top_k/histogram.cuh"
#include "backends/cuda/top_k/items.cuh"
#include "backends/cuda/top_k/score_tile.cuh"
#include "backends/cuda/top_k/search.cuh"

namespace sparsemla::gpu::selection {

// It lives in shared memory. A warp's even and odd lanes each have a leader.
class Leaders {
 public:
  // This thread's sample, or -1. It lies as if at random, so that the order of a row's values does not matter.
  __device__ static int32_t sampled_column(Range columns, int32_t wanted) {
    const uint32_t mixed = (threadIdx.x + 1) * 0x9E3779B9;
    const uint32_t offset = __umulhi((mixed ^ mixed >> 15) * 0x85EBCA6B, columns.size());
    const int member = lane_index() / 2;
    const bool is_needed = member == 0 || (2 * member + 1) * static_cast<float>(wanted) < 1.2F * columns.size();
    return is_needed ? columns.begin + static_cast<int32_t>(offset) : -1;
  }

  // For all threads, each with its sample or -inf. It calls `on_arrival` once the warp's samples are there. It fails
  // where the leaders lie on a plateau, and then still gives a coder, and where too few compete.
  template <class OnArrival>
  __device__ bool guess(bool has_sample, float sample, int32_t columns, int32_t wanted, LinearCoder& coder,
                        const OnArrival& on_arrival) {
    // One warp works this out while the samples are under way.
    if (warp_index() == 0) {
      const Window window = window_for(__popc(__ballot_sync(kAllLanes, has_sample)) / 2, columns, wanted);
      if (lane_index() == 0) window_ = window;
    }
    // A leader's number replaces the last bits of its key, so that no two are equal.
    const uint32_t key = (float_key(sample) & kValueBits) | (2 * warp_index() + lane_index() % 2);
    const uint32_t even = warp_max(lane_index() % 2 == 0 ? key : 0);
    const uint32_t odd = warp_max(lane_index() % 2 == 1 ? key : 0);
    const uint32_t own = lane_index() == 0 ? even : odd;
    if (lane_index() < 2) keys_[2 * warp_index() + lane_index()] = own;
    on_arrival();
    __syncthreads();

    const Window window = window_;
    const uint32_t other = keys_[lane_index()];
    const uint32_t above_even = __ballot_sync(kAllLanes, other > even);
    const uint32_t above_odd = __ballot_sync(kAllLanes, other > odd);
    if (lane_index() < 2) ranked_[__popc(lane_index() == 0 ? above_even : above_odd)] = value_of(own & kValueBits);
    const uint32_t competing = __popc(__ballot_sync(kAllLanes, other >= kLowestFiniteKey));
    __syncthreads();

    const float low = ranked_[min(competing - 1, window.low_rank)];
    coder = LinearCoder::of_window(low, window.stretch * (ranked_[window.high_rank] - low), 0.05F);
    const float* middle = ranked_ + (window.low_rank + window.high_rank) / 2;
    if (isnan(middle[2])) coder = {};
    return __all_sync(kAllLanes, middle[-2] > middle[2]);
  }

 private:
  static constexpr int kLeaders = 2 * kThreads / kWarpSize;
  static constexpr uint32_t kValueBits = ~uint32_t{kLeaders - 1};
  static_assert(kLeaders == kWarpSize);

  struct alignas(16) Window {
    uint32_t low_rank;  // In about one row in 10,000 is this leader wanted.
    uint32_t high_rank;
    float stretch;  // The width over the distance between those two. The best leaders may be outliers.
  };

  __device__ static Window window_for(int samples, int32_t columns, int32_t wanted) {
    const float kept = __fdividef(static_cast<float>(wanted), static_cast<float>(columns));
    const float unwanted = __powf(fmaxf(1 - kept, 0.25F), static_cast<float>(samples));
    const float expected = kLeaders * (1 - unwanted);
    const float variance = fmaxf(expected * unwanted, 1);
    return {
        clamp_to<uint32_t>(static_cast<uint32_t>(expected + 3.6F * variance * rsqrtf(variance) + 1), 9, kLeaders - 1),
        max(static_cast<uint32_t>(0.4F * expected), 1U), 1.26F + __fdividef(6.3F, fmaxf(expected, 2.5F))};
  }

  // What does not compete becomes NaN.
  __device__ static float value_of(uint32_t key) {
    return __uint_as_float(key ^ (~(static_cast<int32_t>(key) >> 31) | INT32_MIN));
  }

  Window window_;
  uint32_t keys_[kLeaders];
  float ranked_[kLeaders];
};

// It takes the place of the Selector's storage, and its list of groups that of the Selector's list.
struct QuickStorage {
  static constexpr int kMaxGroups = kTileItems / kGroupColumns;
  static constexpr int kGroupBytes = kMaxGroups * sizeof(uint16_t);
  static constexpr int kLowerRanks = kWarpSize - 1;

  Tally tally;
  Mailbox mailbox;
  Leaders leaders;
  double entries[kMaxRanked];  // The team's items with the boundary's code.
  uint64_t lifted[kThreads];   // A bit for each of those that a thread keeps.
  int32_t kept[kWarpSize];     // By each warp; and at kLowerRanks, of their entries.
  uint32_t sent;

  // Both by one thread. A team barrier follows the first, and a barrier precedes the second.
  __device__ void open() {
    tally.open();
    mailbox.open();
  }

  __device__ void close() {
    tally.close();
    mailbox.close();
  }

  __device__ std::byte* tile() { return reinterpret_cast<std::byte*>(this) + kTileOffset; }
  __device__ uint16_t* groups() {
    return reinterpret_cast<uint16_t*>(reinterpret_cast<std::byte*>(this) + kListOffset);
  }
};
static_assert(sizeof(QuickStorage) <= kTileOffset);

// What a thread keeps. Its block has results `first` to `first + count` of the row, and `before` of them come first.
struct Choice {
  ItemBits items;
  int32_t before;
  int32_t first;
  int32_t count;

  // For all threads.
  __device__ Kept list_in(uint16_t* list) const {
    uint16_t* next = list + before;
    items.for_each([&](uint32_t item) { *next++ = static_cast<uint16_t>(item); });
    __syncthreads();
    return {first, count, 0, list};
  }
};

// All threads of a team construct one and call `select`, and all get the same answer.
class QuickSearch {
 public:
  // The team's storage is open.
  __device__ QuickSearch(Cluster team, int32_t wanted, QuickStorage& shared)
      : team_(team), wanted_(wanted), shared_(shared) {}

  // `maxima` is optional and holds the best score of each group. It awaits earlier kernels before it reads either.
  // If it succeeds, it has found all that are wanted and has called `sink(span, Choice)`, after which the tile is free.
  template <bool kHasMaxima, class Sink>
  __device__ bool select(const Row<float>& row, const float* maxima, const Sink& sink) {
    clear_counts();
    if (kHasMaxima && searches_by_groups(row.columns.size(), wanted_, team_.size)) {
      return select_by_groups(row, maxima, sink);
    }
    ScoreTile tile(share_of({row.data, row.columns}), shared_.tile());
    Boundary boundary;
    if (!guess(tile, row.columns, kMaxStaged) || !count(tile, boundary, 0)) return false;
    sink(tile.span(), choose(tile, boundary, false));
    return true;
  }

  // After a failure: a coder that suits the row, or else none.
  __device__ LinearCoder guess_to_pass_on() const { return tallies_ == 0 ? coder_ : LinearCoder{}; }

 private:
  static constexpr int32_t kMaxStaged = kTileItems / sizeof(uint16_t);
  static constexpr uint32_t kMaxTallies = 4;
  static constexpr int kRankShift = 16;  // An entry's number is its rank above its item.

  // Each block goes on with the groups that it kept. Some more than are wanted cost less than ranking them.
  template <class Sink>
  __device__ bool select_by_groups(const Row<float>& row, const float* maxima, const Sink& sink) {
    const Range groups = row.groups();
    const ColumnSpan share = share_of({maxima, groups});
    ScoreTile first_tile(MaximaSpan{share, {groups.begin - share.first, groups.end - share.first}}, shared_.tile());
    const int32_t room = wanted_ + 2 * kMaxRanked;
    Boundary boundary;
    if (!guess(first_tile, groups, QuickStorage::kMaxGroups) || !count(first_tile, boundary, room)) return false;
    const auto kept =
        static_cast<uint32_t>(choose(first_tile, boundary, fits(boundary, room)).list_in(shared_.groups()).count);

    ScoreTile tile(ListedSpan{{row.data, share.first * kGroupColumns, kept * kGroupColumns}, shared_.groups()},
                   shared_.tile());
    // Where good scores lie close together, the columns' boundary is far above the groups', and needs a closer look.
    for (bool zoomed_in = false;;) {
      start_again(tile);
      if (count(tile, boundary, 0)) break;
      if (boundary.code == 0 || zoomed_in || tallies_ == kMaxTallies) return false;
      zoomed_in = boundary.code < kTopCode;
      coder_ = coder_.zoomed_to(boundary.code);
    }
    sink(tile.span(), choose(tile, boundary, false));
    return true;
  }

  __device__ ColumnSpan share_of(const Row<float>& row) const {
    const int32_t begin = row.columns.begin & -kGroupColumns;
    const Range share = share_of_items(row.columns.end - begin, team_);
    return {row.data, begin + share.begin, static_cast<uint32_t>((share.size() + kGroupColumns - 1) & -kGroupColumns)};
  }

  // Also starts the tile's loads.
  template <class Tile>
  __device__ bool guess(Tile& tile, Range columns, int32_t most_wanted) {
    const int32_t sampled = Leaders::sampled_column(columns, wanted_);
    const float* sample_at = pinned(tile.span().row + sampled);
    const bool suits = wanted_ > 0 && wanted_ <= most_wanted && wanted_ + wanted_ / 2 <= columns.size() &&
                       columns.end - (columns.begin & -kGroupColumns) <= team_.size * kTileItems;
    if (!suits) return false;
    await_input();
    const float sample = sampled >= 0 ? *sample_at : -kInfinity;
    // Samples would queue behind the tile's loads, which can as well travel while the leaders are ranked.
    return shared_.leaders.guess(sampled >= 0, sample, columns.size(), wanted_, coder_, [&] { tile.start_loads(); });
  }

  __device__ static bool fits(const Boundary& boundary, int32_t room) {
    return room > 0 && boundary.above + boundary.inside <= room && boundary.most_from <= QuickStorage::kMaxGroups;
  }

  // Finds a boundary whose items can be ranked, or else all fit the `room` for groups.
  template <class Tile>
  __device__ bool count(Tile& tile, Boundary& boundary, int32_t room) {
    tile.encode(coder_, shared_.tally);
    boundary = shared_.tally.find_boundary(team_, tile.span().count, wanted_, tallies_++);
    return __all_sync(kAllLanes, boundary.code > 0 && (boundary.inside <= kMaxRanked || fits(boundary, room)));
  }

  template <class Tile>
  __device__ void start_again(Tile& tile) const {
    tile.start_loads();
    clear_counts();
    team_.sync_shared();
  }

  __device__ void clear_counts() const {
    shared_.tally.clear();
    shared_.lifted[threadIdx.x] = 0;
    if (threadIdx.x < kWarpSize) shared_.kept[threadIdx.x] = 0;
    if (threadIdx.x == 0) shared_.sent = 0;
  }

  template <class Tile>
  __device__ Choice choose(const Tile& tile, const Boundary& boundary, bool keeps_boundary) {
    const int thread_bits = tile.thread_bits();
    const auto split = tile.split_at(boundary.code);
    uint64_t kept = keeps_boundary ? split.above | split.inside : split.above;
    if (!keeps_boundary) {
      ItemBits{split.inside, thread_bits}.for_each(
          [&](uint32_t item) { send_entry(tile.span(), item, boundary.inside_before); });
    }
    const int32_t in_warp = warp_sum(__popcll(kept));
    if (lane_index() == 0) atomicAdd(&shared_.kept[warp_index()], in_warp);
    if (!keeps_boundary) {
      shared_.mailbox.await(team_, boundary.inside * sizeof(double), gathers_++);
      lift_best_entries(boundary.inside, wanted_ - boundary.above, thread_bits);
    }
    __syncthreads();

    kept |= shared_.lifted[threadIdx.x];
    const int32_t of_warp = lane_index() < kThreads / kWarpSize ? shared_.kept[lane_index()] : 0;
    const int32_t own = __popcll(kept);
    return {.items = {kept, thread_bits},
            .before = warp_sum(lane_index() < warp_index() ? of_warp : 0) + warp_prefix_sum(own) - own,
            .first = boundary.above_before + shared_.kept[QuickStorage::kLowerRanks],
            .count = warp_sum(of_warp)};
  }

  template <class Span>
  __device__ void send_entry(const Span& span, uint32_t item, int32_t first_place) const {
    const uint32_t key = float_key(span.row[span.column(item)]);
    const auto entry = bits_as<double>(make_entry(key, team_.rank << kRankShift | item));
    double* place = shared_.entries + first_place + atomicInc(&shared_.sent, UINT32_MAX);
    if (team_.alone()) {
      *place = entry;
      return;
    }
#pragma unroll 1
    for (int rank = 0; rank < team_.size; rank += 2) {
      shared_.mailbox.send(team_, rank, place, entry);
      shared_.mailbox.send(team_, rank + 1, place, entry);
    }
  }

  __device__ void lift_best_entries(int32_t entries, int32_t missing, int thread_bits) const {
    rank_entries(shared_.entries, entries, [&](int32_t place, double entry) {
      const int32_t item = number_of(bits_as<uint64_t>(entry)) - (team_.rank << kRankShift);
      if (place >= missing || item >= kTileItems) return;
      const uint32_t thread = static_cast<uint32_t>(item) >> thread_bits;
      atomicAdd(&shared_.kept[item < 0 ? QuickStorage::kLowerRanks : thread / kWarpSize], 1);
      if (item < 0) return;
      const uint32_t bit = item - (thread << thread_bits);
      atomicOr(reinterpret_cast<uint32_t*>(shared_.lifted + thread) + bit / 32, 1U << bit % 32);
    });
  }

  Cluster team_;
  int32_t wanted_;
  QuickStorage& shared_;
  LinearCoder coder_{};
  uint32_t tallies_ = 0;
  uint32_t gathers_ = 0;
};

}  // namespace sparsemla::gpu::selection
