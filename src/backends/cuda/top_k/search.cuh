// The general search for the k best items of a row, by one cluster. docs/kernels/top_k.md describes it.
// One pass builds a histogram, and the few items in the threshold bin are then ranked exactly. If they are many, their
// range of keys is binned again until they are few or all equal. Prefix sums then list the selected items in their own
// order, so no result depends on the order of atomics.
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

namespace sparsemla::gpu::top_k {

// A CTA keeps its items in bins above `bin`, and its first `ties` items in that bin.
struct Cutoff {
  uint32_t bin = 0;
  int32_t ties = 0;
  int32_t first = 0;  // How many items the CTAs of lower rank keep.
  int32_t total = 0;  // How many the cluster keeps.
};

template <class Key>
struct SearchStorage {
  Histogram histogram;
  SampleEstimator sample;
  Mailbox mailbox;
  Quickselect<EntryOf<Key>> threshold_items;             // The cluster's items in the threshold bin.
  int32_t listed[decltype(threshold_items)::kCapacity];  // This CTA's, and later those of them that are kept.
  struct alignas(16) Counts {
    int32_t listed, promoted, kept_before, kept;
  } counts;
  std::conditional_t<sizeof(Key) == 4, unsigned, unsigned long long> lowest, highest;  // The types that atomics take.
  KeyBinner<Key> key_binner;
  Key cluster_lowest, cluster_highest;

  // By one thread, before a cluster barrier.
  __device__ void open() {
    histogram.open();
    mailbox.open();
  }
};

__device__ __forceinline__ void pdl_wait_and_launch_dependents() {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
}

// Finds the cutoff. All threads of the cluster call every method, and a cluster barrier separates two searches.
template <class Items>
class Search {
 public:
  using Element = typename Items::Element;
  using Key = typename Items::Key;

  // A caller that has already waited for the input may pass the binner to start with.
  __device__ Search(const BinTile<Items>& tile, SearchStorage<Key>& shared, LinearBinner guess = {})
      : tile_(tile), shared_(shared), linear_(guess) {}

  __device__ Cutoff keep_all() {
    pdl_wait_and_launch_dependents();
    linear_ = LinearBinner::of_everything();
    binned_ = false;
    promoted_ = 0;
    return {};
  }

  // The cluster has `count` items, and 0 < wanted < count. A second search starts with the first one's binner.
  __device__ Cutoff find_cutoff(const Cluster& cluster, int32_t count, int32_t wanted) {
    count_by_guess(fminf(__fdividef(static_cast<float>(wanted), static_cast<float>(count)), 1));
    for (;;) {
      const Threshold threshold =
          shared_.histogram.find_threshold(cluster, tile_.items().present.size(), wanted, histograms_++);
      const int32_t missing = wanted - threshold.above;
      if (threshold.inside <= shared_.threshold_items.kCapacity) return rank_threshold_bin(cluster, threshold, missing);

      const auto [lowest, highest] = range_of_keys(cluster, threshold.bin);
      if (lowest > highest) return {.first = threshold.above_before, .total = threshold.above};
      if (lowest == highest && threshold.bin > 0) {
        return {threshold.bin, max(missing - threshold.inside_before, 0),
                threshold.above_before + min(missing, threshold.inside_before), wanted};
      }
      count_by_keys(KeyBinner<Key>::of_range(lowest, highest));
    }
  }

  // Makes the bins of the tile at `first` readable, with the selected items of the threshold bin promoted to the next
  // bin.
  __device__ void restore_bins(int32_t first, uint32_t threshold_bin) const {
    if (binned_) return;
    __syncthreads();
    const auto bin_of = [&](const Element& element) {
      return by_keys_ ? shared_.key_binner.bin(tile_.items().key(element)) : linear_.bin(tile_.items().approx(element));
    };
    tile_.assign_bins_scalar(first, bin_of, [](uint32_t) {});
    __syncthreads();
    if (promoted_ == 0) return;
#pragma unroll 1
    for (uint32_t index = threadIdx.x; index < promoted_; index += kThreads)
      promote(shared_.listed[index] - first, threshold_bin);
    __syncthreads();
  }

 private:
  static constexpr int kRankShift = 25;  // An entry's index is CTA rank << kRankShift | item.

  struct KeyRange {
    Key lowest;
    Key highest;
  };

  __device__ void count_by_guess(float kept) {
    const bool guesses = linear_.scale == 0;
    shared_.histogram.clear();
    if (threadIdx.x == 0) shared_.counts = {};
    Element sampled{};
    if (guesses) {
      pdl_wait_and_launch_dependents();
      sampled = tile_.items().sample(SampleEstimator::fraction());
    }
    by_keys_ = false;
    binned_ = tile_.holds_all();
    promoted_ = 0;
    int32_t first = 0;
    const auto get_binner = [&] {
      if (first > 0) return linear_;
      if (guesses) return linear_ = shared_.sample.binner_for(tile_.items().approx(sampled), kept);
      __syncthreads();
      return linear_;
    };
    do {
      tile_.assign_bins(first, get_binner, [&](uint32_t bin) { shared_.histogram.count(bin); });
      first += kTileItems;
    } while (first < tile_.end());
  }

  __device__ void count_by_keys(const KeyBinner<Key>& binner) {
    by_keys_ = true;
    if (threadIdx.x == 0) shared_.key_binner = binner;
    const auto bin_of = [&](const Element& element) { return binner.bin(tile_.items().key(element)); };
    for (int32_t first = 0; first < tile_.end(); first += kTileItems) {
      tile_.assign_bins_scalar(first, bin_of, [&](uint32_t bin) { shared_.histogram.count(bin); });
    }
  }

  // Of the cluster's eligible items in this bin. Without any, lowest > highest.
  __device__ KeyRange range_of_keys(const Cluster& cluster, uint32_t bin) const {
    KeyRange range{~Key{0}, 0};
    shared_.histogram.clear();
    if (threadIdx.x == 0) shared_.lowest = range.lowest, shared_.highest = range.highest;
    for (int32_t first = 0; first < tile_.end(); first += kTileItems) {
      restore_bins(first, bin);
      tile_.for_each(first, [&](int32_t offset, const Element& element, bool) {
        const Key key = tile_.items().key(element);
        const bool counts = (tile_.bin(offset) == bin) & (max(key, Key{Items::kLowestEligible}) == key);
        range = {min(range.lowest, counts ? key : range.lowest), max(range.highest, counts ? key : 0)};
      });
    }
    __syncthreads();
    range = {warp_min(range.lowest), warp_max(range.highest)};
    if (lane_index() == 0) atomicMin(&shared_.lowest, range.lowest), atomicMax(&shared_.highest, range.highest);
    cluster.sync_shared();
    if (warp_index() == 0) {
      const SearchStorage<Key>& other = *cluster.shared_of(lane_index() % cluster.size, &shared_);
      shared_.cluster_lowest = warp_min(static_cast<Key>(other.lowest));
      shared_.cluster_highest = warp_max(static_cast<Key>(other.highest));
    }
    cluster.sync_shared();
    return {shared_.cluster_lowest, shared_.cluster_highest};
  }

  // Gives every CTA the cluster's items in the threshold bin.
  __device__ void gather_threshold_bin(const Cluster& cluster, const Threshold& threshold) {
    for (int32_t first = 0; first < tile_.end(); first += kTileItems) {
      restore_bins(first, threshold.bin);
      const ItemMask mask = tile_.mask_equal(first, threshold.bin);
      if (mask.count() > 0) mask.list(first, shared_.listed + atomicAdd(&shared_.counts.listed, mask.count()));
    }
    __syncthreads();
    const int rank_bits = 31 - __clz(cluster.size);
#pragma unroll 1
    for (int32_t index = threadIdx.x >> rank_bits; index < threshold.inside_here; index += kThreads >> rank_bits) {
      const int32_t item = shared_.listed[index];
      const auto entry = make_entry(tile_.items().key(tile_.items().load(item)), cluster.rank << kRankShift | item);
      shared_.mailbox.send(cluster, threadIdx.x & (cluster.size - 1),
                           shared_.threshold_items.entries() + threshold.inside_before + index, entry);
    }
    shared_.mailbox.await(cluster, threshold.inside * sizeof(EntryOf<Key>), gathers_++);
  }

  __device__ Cutoff rank_threshold_bin(const Cluster& cluster, const Threshold& threshold, int32_t missing) {
    shared_.threshold_items.clear();
    gather_threshold_bin(cluster, threshold);
    shared_.threshold_items.take_largest(threshold.inside, missing, kLowestEntry<Items>, [&](EntryOf<Key> entry) {
      const int32_t item = index_of(entry) - (cluster.rank << kRankShift);
      atomicAdd(&shared_.counts.kept, 1);
      if (item < 0) atomicAdd(&shared_.counts.kept_before, 1);
      if (item < 0 || item >= 1 << kRankShift) return;
      if (binned_) return promote(item, threshold.bin);
      shared_.listed[atomicAdd(&shared_.counts.promoted, 1)] = item;
    });
    __syncthreads();
    const auto counts = shared_.counts;
    promoted_ = counts.promoted;
    return {.bin = threshold.bin,
            .first = threshold.above_before + counts.kept_before,
            .total = threshold.above + counts.kept};
  }

  __device__ void promote(uint32_t offset, uint32_t threshold_bin) const {
    if (offset < kTileItems) tile_.bin(offset) = static_cast<uint8_t>(threshold_bin + 1);
  }

  const BinTile<Items>& tile_;
  SearchStorage<Key>& shared_;
  LinearBinner linear_;
  uint32_t by_keys_ : 1 = 0;  // Whether a KeyBinner made the bins.
  uint32_t binned_ : 1 = 0;   // The tile holds the bins of all items.
  uint32_t promoted_ : 11 = 0;
  uint32_t histograms_ : 8 = 0;
  uint32_t gathers_ : 8 = 0;
};

// What a CTA keeps of one tile: results `first` to `first + count` of the row.
struct Kept {
  int32_t first;
  int32_t count;
  int32_t tile_first;
  const uint16_t* offsets;

  __device__ int32_t item(int32_t index) const { return tile_first + offsets[index]; }
};

// Adds the CTA's first `ties` tied items to `kept`, and returns how many ties are left for the next tile.
__device__ __forceinline__ int32_t keep_ties(const ItemMask& tied, int32_t ties, CtaScan<int32_t, kThreads>& scan,
                                             ItemMask& kept) {
  int32_t total = 0;
  const int32_t allowed = ties - scan.exclusive_sum(tied.count(), total);
  __syncthreads();
  uint64_t bits = allowed > 0 ? uint64_t{tied.high} << 32 | tied.low : 0;
  while (bits != 0 && __popcll(bits) > allowed) bits &= ~(uint64_t{1} << (63 - __clzll(static_cast<long long>(bits))));
  kept.low |= static_cast<uint32_t>(bits);
  kept.high |= static_cast<uint32_t>(bits >> 32);
  return max(ties - total, 0);
}

// Stream compaction. All threads call `sink(Kept)` once for each tile. Returns how many items this CTA and those of
// lower rank keep.
template <class Items, class Sink>
__device__ int32_t compact(const BinTile<Items>& tile, const Search<Items>& search, Cutoff cutoff,
                           CtaScan<int32_t, kThreads>& scan, const Sink& sink) {
#pragma unroll 1
  for (int32_t first = 0; first < tile.end(); first += kTileItems) {
    search.restore_bins(first, cutoff.bin);
    ItemMask kept = tile.mask_above(first, cutoff.bin);
    if (cutoff.ties > 0) cutoff.ties = keep_ties(tile.mask_equal(first, cutoff.bin), cutoff.ties, scan, kept);
    int32_t count = 0;
    kept.list(0, tile.staging() + scan.exclusive_sum(kept.count(), count));
    __syncthreads();
    sink(Kept{cutoff.first, count, first, tile.staging()});
    cutoff.first += count;
  }
  return cutoff.first;
}

inline Grid grid_for(const Plan& plan, int32_t rows) {
  return {dim3(static_cast<unsigned>(rows * plan.cluster_size)), kThreads, plan.shared_bytes, plan.cluster_size};
}

// Selects the k best items of one row, in their own order, with ties to the first. All threads of a cluster construct
// one and call one of its `select`s. Short rows are left to rank 0, and the other CTAs are idle. It does the PDL wait
// itself, as late as it can. All threads of a CTA call the sink, as `sink(items, Kept)`.
template <class Key>
class Selector {
 public:
  // It touches no global memory.
  __device__ explicit Selector(const Plan& plan, Cluster cluster = Cluster::current())
      : plan_(plan), shared_(pinned_shared_storage<Storage>()), cluster_(cluster) {
    if (cluster_.alone()) return;
    if (threadIdx.x == 0) shared_.search.open();
    cluster_.sync_shared();
  }

  // The CTAs that still work on the row.
  __device__ const Cluster& cluster() const { return cluster_; }
  __device__ bool idle() const { return cluster_.rank >= cluster_.size; }

  // After `select`, one CTA finishes the row. Only that CTA gets the number of all results.
  __device__ bool finishes_row() const { return cluster_.is_last(); }

  // After `select` on a row: how many results the whole cluster has.
  __device__ int32_t total() const { return total_; }

  // Free after `select` and a barrier.
  __device__ CtaScan<int32_t, kThreads>& scan() const { return shared_.scan; }

  // Null if the plan has none.
  __device__ std::byte* sort_memory() const {
    return plan_.shared_bytes > plan_.sort_offset ? shared_at(plan_.sort_offset) : nullptr;
  }

  // kTileItems bytes that are free after `select` and a cluster barrier.
  __device__ std::byte* spare_memory() const { return shared_at(kTileOffset); }

  // `slice_of(cluster)` gives this CTA's part of `count` items.
  template <class SliceOf, class Sink>
  __device__ int32_t select(int32_t count, int32_t wanted, const SliceOf& slice_of, const Sink& sink) {
    if (count <= max(wanted, kMaxSingleCtaItems)) cluster_.size = 1;
    if (idle() || wanted == 0) return 0;
    const auto items = slice_of(cluster_);
    const BinTile tile(items, shared_at(kTileOffset));
    Search search(tile, shared_.search);
    const Cutoff cutoff = count <= wanted ? search.keep_all() : search.find_cutoff(cluster_, count, wanted);
    return compact(tile, search, cutoff, shared_.scan, [&](const Kept& kept) { sink(items, kept); });
  }

  // `maxima` is optional and holds the best value of each group.
  template <class T, class Sink>
  __device__ int32_t select(const Row<T>& row, const T* maxima, Order<T> order, int32_t wanted, const Sink& sink,
                            LinearBinner guess = {}) {
    const int32_t columns = row.columns.size();
    bool by_groups = maxima != nullptr && searches_by_groups(columns, wanted, cluster_.size);
    const Row<T> searched = by_groups ? Row<T>{maxima, row.groups()} : row;
    if (columns <= max(wanted, kMaxSingleCtaItems)) cluster_.size = 1;
    RowItems<T> items = RowItems<T>::of_columns(searched, order, cluster_, group_list());
    const BinTile tile(items, shared_at(kTileOffset));
    Search search(tile, shared_.search, guess);
    if (idle() || wanted == 0) {
      pdl_wait_and_launch_dependents();
      return 0;
    }

    // Both rounds run the same instructions, which the second then finds in the cache.
    for (;; by_groups = false) {
      const Cutoff cutoff =
          columns <= wanted ? search.keep_all() : search.find_cutoff(cluster_, items.row.columns.size(), wanted);
      const int32_t results = compact(tile, search, cutoff, shared_.scan, [&](const Kept& kept) {
        if (by_groups) return list_groups(items, kept, cutoff.total);
        sink(items, kept);
      });
      total_ = cluster_.alone() ? results : cutoff.total;
      if (!by_groups || cutoff.total == 0) return results;
      cluster_.sync();
      items = RowItems<T>::of_groups(row, order, cluster_, group_list(), cutoff.total);
    }
  }

 private:
  struct Storage {
    SearchStorage<Key> search;
    CtaScan<int32_t, kThreads> scan;
  };
  static_assert(sizeof(Storage) + 512 <= kTileOffset);

  __device__ std::byte* shared_at(int32_t offset) const { return reinterpret_cast<std::byte*>(&shared_) + offset; }
  __device__ int32_t* group_list() const { return reinterpret_cast<int32_t*>(shared_at(kListOffset)); }

  // Sends each kept group to the CTA that will search it.
  template <class T>
  __device__ void list_groups(const RowItems<T>& maxima, const Kept& kept, int32_t total) const {
    const auto slice = static_cast<uint32_t>(slice_size(total * kGroupColumns, cluster_)) / kGroupColumns;
#pragma unroll 1
    for (int32_t index = threadIdx.x; index < kept.count; index += kThreads) {
      const auto position = static_cast<uint32_t>(kept.first + index);
      const uint32_t rank = cluster_.alone() ? 0 : position / slice;
      cluster_.shared_of(rank, group_list())[position - rank * slice] = maxima.first_column + kept.item(index);
    }
  }

  const Plan& plan_;
  Storage& shared_;
  Cluster cluster_;
  int32_t total_ = 0;
};

}  // namespace sparsemla::gpu::top_k
