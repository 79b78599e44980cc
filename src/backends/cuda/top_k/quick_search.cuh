// select's fast path, for the usual row of scores: its bins fit the cluster's shared memory, and few scores tie with
// the k-th best. In decoding a CTA runs each instruction about once, from a cold instruction cache, so this is short,
// straight-line code. On any other row it gives up before it has written a result, and the Selector takes over.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/primitives/rank.cuh"
#include "backends/cuda/primitives/scan.cuh"
#include "backends/cuda/top_k/histogram.cuh"
#include "backends/cuda/top_k/items.cuh"
#include "backends/cuda/top_k/score_tile.cuh"
#include "backends/cuda/top_k/search.cuh"

namespace sparsemla::gpu::top_k {

// Estimates the k-th best score from 32 sample maxima. Each is the maximum of up to 16 samples, a number chosen so that
// about half of the maxima are among the k best. That is as accurate as several hundred samples, and leaves only 32
// values to rank. Each warp has one maximum for its even lanes and one for its odd lanes. It lives in shared memory.
class SampleMaxima {
 public:
  // The column that this thread samples, or -1. It is hashed, so that the order of a row's values does not matter.
  __device__ static int32_t sampled_column(Range columns, int32_t wanted) {
    const uint32_t mixed = (threadIdx.x + 1) * 0x9E3779B9;
    const uint32_t offset = __umulhi((mixed ^ mixed >> 15) * 0x85EBCA6B, columns.size());
    const int member = lane_index() / 2;
    const bool is_needed = member == 0 || (2 * member + 1) * static_cast<float>(wanted) < 1.2F * columns.size();
    return is_needed ? columns.begin + static_cast<int32_t>(offset) : -1;
  }

  // For all threads, each with its sample or -inf. Calls `on_arrival` once the warp's samples have arrived. Returns
  // false if the maxima near the threshold are all equal, in which case `binner` is still usable, or if too few are
  // eligible.
  template <class OnArrival>
  __device__ bool guess(bool has_sample, float sample, int32_t columns, int32_t wanted, LinearBinner& binner,
                        const OnArrival& on_arrival) {
    // One warp computes the window's ranks while the samples are in flight.
    if (warp_index() == 0) {
      const Window window = window_for(__popc(__ballot_sync(kAllLanes, has_sample)) / 2, columns, wanted);
      if (lane_index() == 0) window_ = window;
    }
    // The index of a maximum replaces the low bits of its key, so that no two are equal.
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
    const uint32_t eligible = __popc(__ballot_sync(kAllLanes, other >= kLowestFiniteKey));
    __syncthreads();

    const float low = ranked_[min(eligible - 1, window.low_rank)];
    binner = LinearBinner::of_window(low, window.stretch * (ranked_[window.high_rank] - low), 0.05F);
    const float* middle = ranked_ + (window.low_rank + window.high_rank) / 2;
    if (isnan(middle[2])) binner = {};
    return __all_sync(kAllLanes, middle[-2] > middle[2]);
  }

 private:
  static constexpr int kMaxima = 2 * kThreads / kWarpSize;
  static constexpr uint32_t kValueBits = ~uint32_t{kMaxima - 1};
  static_assert(kMaxima == kWarpSize);

  struct alignas(16) Window {
    uint32_t low_rank;  // This maximum is among the k best in about one row in 10,000.
    uint32_t high_rank;
    float stretch;  // The width over the distance between those two. The best maxima may be outliers.
  };

  __device__ static Window window_for(int samples, int32_t columns, int32_t wanted) {
    const float kept = __fdividef(static_cast<float>(wanted), static_cast<float>(columns));
    const float unwanted = __powf(fmaxf(1 - kept, 0.25F), static_cast<float>(samples));
    const float expected = kMaxima * (1 - unwanted);
    const float variance = fmaxf(expected * unwanted, 1);
    return {
        clamp_to<uint32_t>(static_cast<uint32_t>(expected + 3.6F * variance * rsqrtf(variance) + 1), 9, kMaxima - 1),
        max(static_cast<uint32_t>(0.4F * expected), 1U), 1.26F + __fdividef(6.3F, fmaxf(expected, 2.5F))};
  }

  // The inverse of float_key. A key that is not eligible gives NaN.
  __device__ static float value_of(uint32_t key) {
    return __uint_as_float(key ^ (~(static_cast<int32_t>(key) >> 31) | INT32_MIN));
  }

  Window window_;
  uint32_t keys_[kMaxima];
  float ranked_[kMaxima];
};

// It overlays the Selector's storage, and its list of groups overlays the Selector's.
struct QuickStorage {
  static constexpr int kMaxGroups = kQuickListBytes / sizeof(uint16_t);
  static constexpr int kLowerRanks = kWarpSize - 1;

  Histogram histogram;
  Mailbox mailbox;
  SampleMaxima sample_maxima;
  double entries[kMaxRanked];   // The cluster's items in the threshold bin. No entry's bits are a NaN.
  uint64_t promoted[kThreads];  // Each thread's mask of its selected items in that bin.
  int32_t kept[kWarpSize];      // For each warp; at kLowerRanks, the entries that lower ranks keep.
  uint32_t sent;

  // Both by one thread. A cluster barrier follows the first, and a barrier precedes the second.
  __device__ void open() {
    histogram.open();
    mailbox.open();
  }

  __device__ void close() {
    histogram.close();
    mailbox.close();
  }

  __device__ std::byte* tile() { return reinterpret_cast<std::byte*>(this) + kTileOffset; }
  __device__ uint16_t* groups() {
    return reinterpret_cast<uint16_t*>(reinterpret_cast<std::byte*>(this) + kListOffset);
  }
};
static_assert(sizeof(QuickStorage) <= kTileOffset);

// A thread's selected items. Its CTA has results `first` to `first + count` of the row, and the lower threads have
// `before` of them.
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

// All threads of a cluster construct one and call `select`, and all get the same answer.
class QuickSearch {
 public:
  // The cluster's storage is open.
  __device__ QuickSearch(Cluster cluster, int32_t wanted, QuickStorage& shared)
      : cluster_(cluster), wanted_(wanted), shared_(shared) {}

  // `maxima` is optional and holds the best score of each group. The PDL wait comes before the first read. On success
  // it has found all `wanted` results and has called `sink(span, Choice)`, after which the tile is free.
  template <bool kHasMaxima, class Sink>
  __device__ bool select(const Row<float>& row, const float* maxima, const Sink& sink) {
    clear_counts();
    if (kHasMaxima && maxima != nullptr && searches_by_groups(row.columns.size(), wanted_, cluster_.size)) {
      return select_by_groups(row, maxima, sink);
    }
    ScoreTile tile(slice_of({row.data, row.columns}), shared_.tile());
    Threshold threshold;
    if (!guess(tile, row.columns, kMaxStaged) || !count(tile, threshold, 0)) return false;
    sink(tile.span(), choose(tile, threshold, false));
    return true;
  }

  // After a failure: a binner that suits the row, or else none.
  __device__ LinearBinner guess_to_pass_on() const { return histograms_ == 0 ? binner_ : LinearBinner{}; }

 private:
  static constexpr int32_t kMaxStaged = kTileItems / sizeof(uint16_t);
  static constexpr uint32_t kMaxHistograms = 4;
  static constexpr int kRankShift = 16;  // An entry's index is CTA rank << kRankShift | item.

  // Each CTA continues with the groups that it kept. Keeping the whole threshold bin costs less than ranking it.
  template <class Sink>
  __device__ bool select_by_groups(const Row<float>& row, const float* maxima, const Sink& sink) {
    const Range groups = row.groups();
    const ColumnSpan slice = slice_of({maxima, groups});
    ScoreTile first_tile(MaximaSpan{slice, {groups.begin - slice.first, groups.end - slice.first}}, shared_.tile());
    const int32_t room = wanted_ + 2 * kMaxRanked;
    Threshold threshold;
    if (!guess(first_tile, groups, QuickStorage::kMaxGroups) || !count(first_tile, threshold, room)) return false;
    const auto kept =
        static_cast<uint32_t>(choose(first_tile, threshold, fits(threshold, room)).list_in(shared_.groups()).count);

    ScoreTile tile(ListedSpan{{row.data, slice.first * kGroupColumns, kept * kGroupColumns}, shared_.groups()},
                   shared_.tile());
    // If the best scores lie in few groups, the columns' threshold lies far above that of the groups, and the bins
    // must be refined around it.
    for (bool zoomed_in = false;;) {
      start_again(tile);
      if (count(tile, threshold, 0)) break;
      if (threshold.bin == 0 || zoomed_in || histograms_ == kMaxHistograms) return false;
      zoomed_in = threshold.bin < kTopBin;
      binner_ = binner_.zoomed_to(threshold.bin);
    }
    sink(tile.span(), choose(tile, threshold, false));
    return true;
  }

  __device__ ColumnSpan slice_of(const Row<float>& row) const {
    const int32_t begin = row.columns.begin & -kGroupColumns;
    const Range slice = slice_of_items(row.columns.end - begin, cluster_);
    return {row.data, begin + slice.begin, static_cast<uint32_t>((slice.size() + kGroupColumns - 1) & -kGroupColumns)};
  }

  // Also starts the tile's loads.
  template <class Tile>
  __device__ bool guess(Tile& tile, Range columns, int32_t most_wanted) {
    const int32_t sampled = SampleMaxima::sampled_column(columns, wanted_);
    const float* sample_at = pinned(tile.span().row + sampled);
    const bool suits = wanted_ > 0 && wanted_ <= most_wanted && wanted_ + wanted_ / 2 <= columns.size() &&
                       columns.end - (columns.begin & -kGroupColumns) <= cluster_.size * kTileItems;
    if (!suits) return false;
    pdl_wait_and_launch_dependents();
    const float sample = sampled >= 0 ? *sample_at : -kInfinity;
    // The tile's loads start only once the samples are in, which would otherwise queue behind them. They overlap the
    // ranking of the maxima.
    return shared_.sample_maxima.guess(sampled >= 0, sample, columns.size(), wanted_, binner_,
                                       [&] { tile.start_loads(); });
  }

  __device__ static bool fits(const Threshold& threshold, int32_t room) {
    return room > 0 && threshold.above + threshold.inside <= room && threshold.most_from <= QuickStorage::kMaxGroups;
  }

  // Builds the histogram. Succeeds if the threshold bin is small enough to rank, or fits whole in the `room` for
  // groups.
  template <class Tile>
  __device__ bool count(Tile& tile, Threshold& threshold, int32_t room) {
    tile.assign_bins(binner_, shared_.histogram);
    threshold = shared_.histogram.find_threshold(cluster_, tile.span().count, wanted_, histograms_++);
    return __all_sync(kAllLanes, threshold.bin > 0 && (threshold.inside <= kMaxRanked || fits(threshold, room)));
  }

  template <class Tile>
  __device__ void start_again(Tile& tile) const {
    tile.start_loads();
    clear_counts();
    cluster_.sync_shared();
  }

  __device__ void clear_counts() const {
    shared_.histogram.clear();
    shared_.promoted[threadIdx.x] = 0;
    if (threadIdx.x < kWarpSize) shared_.kept[threadIdx.x] = 0;
    if (threadIdx.x == 0) shared_.sent = 0;
  }

  template <class Tile>
  __device__ Choice choose(const Tile& tile, const Threshold& threshold, bool keeps_whole_bin) {
    const int thread_bits = tile.thread_bits();
    const auto split = tile.split_at(threshold.bin);
    uint64_t kept = keeps_whole_bin ? split.above | split.inside : split.above;
    if (!keeps_whole_bin) {
      ItemBits{split.inside, thread_bits}.for_each(
          [&](uint32_t item) { send_entry(tile.span(), item, threshold.inside_before); });
    }
    const int32_t in_warp = warp_sum(__popcll(kept));
    if (lane_index() == 0) atomicAdd(&shared_.kept[warp_index()], in_warp);
    if (!keeps_whole_bin) {
      shared_.mailbox.await(cluster_, threshold.inside * sizeof(double), gathers_++);
      promote_best_entries(threshold.inside, wanted_ - threshold.above, thread_bits);
    }
    __syncthreads();

    // A CtaScan would take one more barrier. Here the warps' sums were added up before the last one.
    kept |= shared_.promoted[threadIdx.x];
    const int32_t of_warp = lane_index() < kThreads / kWarpSize ? shared_.kept[lane_index()] : 0;
    const int32_t own = __popcll(kept);
    return {.items = {kept, thread_bits},
            .before = warp_sum(lane_index() < warp_index() ? of_warp : 0) + warp_prefix_sum(own) - own,
            .first = threshold.above_before + shared_.kept[QuickStorage::kLowerRanks],
            .count = warp_sum(of_warp)};
  }

  template <class Span>
  __device__ void send_entry(const Span& span, uint32_t item, int32_t first_position) const {
    const uint32_t key = float_key(span.row[span.column(item)]);
    const auto entry = bits_as<double>(make_entry(key, cluster_.rank << kRankShift | item));
    double* position = shared_.entries + first_position + atomicInc(&shared_.sent, UINT32_MAX);
    if (cluster_.alone()) {
      *position = entry;
      return;
    }
#pragma unroll 1
    for (int rank = 0; rank < cluster_.size; rank += 2) {
      shared_.mailbox.send(cluster_, rank, position, entry);
      shared_.mailbox.send(cluster_, rank + 1, position, entry);
    }
  }

  __device__ void promote_best_entries(int32_t entries, int32_t missing, int thread_bits) const {
    rank_entries<kThreads>(shared_.entries, entries, [&](int32_t position, double entry) {
      const int32_t item = index_of(bits_as<uint64_t>(entry)) - (cluster_.rank << kRankShift);
      if (position >= missing || item >= kTileItems) return;
      const uint32_t thread = static_cast<uint32_t>(item) >> thread_bits;
      atomicAdd(&shared_.kept[item < 0 ? QuickStorage::kLowerRanks : thread / kWarpSize], 1);
      if (item < 0) return;
      const uint32_t bit = item - (thread << thread_bits);
      atomicOr(reinterpret_cast<uint32_t*>(shared_.promoted + thread) + bit / 32, 1U << bit % 32);
    });
  }

  Cluster cluster_;
  int32_t wanted_;
  QuickStorage& shared_;
  LinearBinner binner_{};
  uint32_t histograms_ = 0;
  uint32_t gathers_ = 0;
};

}  // namespace sparsemla::gpu::top_k
