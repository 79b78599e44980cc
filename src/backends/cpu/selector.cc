#include "backends/cpu/selector.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <utility>

#include "backends/cpu/threads.h"

namespace sparsemla::cpu {
namespace {

constexpr int32_t kMaxRowParts = 64;
constexpr int32_t kLeastGroups = 128;

// A part must be long enough to repay waking a thread and merging its k results.
int32_t parts_for(int32_t columns, int32_t k) {
  return std::clamp(columns / std::max(16 * kKeyBlock, 8 * k), 1, kMaxRowParts);
}

// Integers in the order of the keys, with no gaps between them. Both zeros have rank 0.
int64_t rank_of(int64_t key) { return key; }
int64_t rank_of(float key) {
  const int32_t magnitude = bits_as<int32_t>(key) & INT32_MAX;
  return std::signbit(key) ? -magnitude : magnitude;
}

template <class Key>
Key key_of(int64_t rank) {
  if constexpr (std::is_floating_point_v<Key>) {
    const auto magnitude = bits_as<float>(static_cast<int32_t>(std::abs(rank)));
    return rank < 0 ? -magnitude : magnitude;
  } else {
    return rank;
  }
}

// The keys seen so far that may be among the best k. Those under a floor are turned away, and whenever the list fills
// it is cut back to k and the floor rises. So a poor floor costs time and never a result.
template <class Key>
class Shortlist {
 public:
  Shortlist(const Chosen<Key>& list, int32_t capacity, int32_t k) : list_(list), capacity_(capacity), k_(k) {}

  Shortlist(std::byte* memory, int32_t capacity, int32_t k)
      : Shortlist({reinterpret_cast<Key*>(memory), reinterpret_cast<ColumnOf<Key>*>(memory) + capacity + kFilterSlack},
                  capacity, k) {}

  static size_t bytes_for(int32_t capacity) { return 2 * sizeof(Key) * (capacity + kFilterSlack); }

  const Chosen<Key>& list() const { return list_; }

  void scan(const KeyRow<Key>& row, Range columns) {
    // For a small k the start of the row usually gives a floor that lets only a few hundred keys through.
    constexpr int32_t kExpectedKeys = 384;
    const int64_t start = std::max<int64_t>(int64_t{columns.size()} * k_ / kExpectedKeys, kKeyBlock);
    auto surveyed = static_cast<int32_t>(std::min<int64_t>(columns.begin + start, columns.end));
    raise_floor(row, {columns.begin, surveyed});
    row.for_each_block(columns, [&](const Key* keys, int32_t count, int32_t first) {
      if (list_.count + count > capacity_) {
        cut();
        if (std::exchange(surveyed, columns.end) < columns.end) raise_floor(row, {first, columns.end});
      }
      list_.count +=
          filters_.keep_at_least(keys, count, first, floor_, list_.keys + list_.count, list_.columns + list_.count);
    });
    cut();
  }

  // Merges in the results of columns that come after all seen so far.
  void absorb(const Chosen<Key>& later) {
    std::copy_n(later.keys, later.count, list_.keys + list_.count);
    std::copy_n(later.columns, later.count, list_.columns + list_.count);
    list_.count += later.count;
    cut();
  }

 private:
  using Limits = std::numeric_limits<Key>;
  static constexpr Key kWorst = Limits::lowest();  // The worst that competes.
  static constexpr Key kBest = Limits::has_infinity ? Limits::infinity() : Limits::max();
  static constexpr Key kNone = Limits::has_infinity ? -kBest : kWorst;

  static Key above(Key key) { return key == kBest ? key : key_of<Key>(rank_of(key) + 1); }

  // The k-th largest of `keys`, or a value that exactly k of them reach; kWorst if fewer compete.
  Key bar_for(const Key* keys, int32_t count) const {
    int64_t low = rank_of(kWorst);
    for (int64_t high = rank_of(kBest); low < high;) {
      const int64_t middle = std::midpoint(high, low);  // Rounds toward `high`.
      const int64_t reaching = filters_.count_at_least(keys, count, key_of<Key>(middle));
      if (reaching == k_) return key_of<Key>(middle);
      if (reaching > k_) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return key_of<Key>(low);
  }

  // Deals the row into interleaved groups. At least k keys reach the k-th largest of the groups' maxima, and seldom
  // many more, whether the row is shuffled, sorted or clustered.
  void raise_floor(const KeyRow<Key>& row, Range columns) {
    const int32_t room = capacity_ - list_.count;
    const auto groups = static_cast<int32_t>(std::bit_floor<uint32_t>(std::min(std::max(4 * k_, kLeastGroups), room)));
    if (groups < kLeastGroups || columns.size() < 2 * groups) return;
    Key* maxima = list_.keys + list_.count;
    std::fill_n(maxima, groups, kNone);
    row.for_each_block(columns, [&](const Key* keys, int32_t count, int32_t first) {
      filters_.fold_maxima(keys, count, groups, maxima + (first - columns.begin) % groups);
    });
    floor_ = std::max(floor_, bar_for(maxima, groups));
  }

  void cut() {
    if (list_.count <= k_) return;
    const Key bar = bar_for(list_.keys, list_.count);
    int64_t ties = k_ - (bar == kBest ? 0 : filters_.count_at_least(list_.keys, list_.count, above(bar)));
    int32_t kept = 0;
    for (int32_t place = 0; place < list_.count; ++place) {
      const Key key = list_.keys[place];
      list_.keys[kept] = key;
      list_.columns[kept] = list_.columns[place];
      kept += key > bar ? 1 : 0;
      if (key == bar && ties-- > 0) ++kept;
    }
    list_.count = kept;
    floor_ = std::max(floor_, above(bar));
  }

  const KeyFilters<Key>& filters_ = key_filters<Key>();
  Chosen<Key> list_;
  int32_t capacity_;
  int32_t k_;
  Key floor_ = kWorst;
};

}  // namespace

template <class Key>
Selector<Key>::Selector(Arena& arena, int32_t rows, int32_t columns, int32_t k)
    : capacity_(std::min(2 * (k + kKeyBlock), columns)),
      parts_(parts_for(columns, k)),
      workers_(scratch_workers(std::max(rows, parts_), Shortlist<Key>::bytes_for(capacity_))),
      memory_(arena.take<std::byte>(workers_, Shortlist<Key>::bytes_for(capacity_))) {}

template <class Key>
int Selector<Key>::row_workers(int32_t rows) const {
  return 2 * rows <= std::min(parts_, available_workers()) ? 1 : workers_;
}

template <class Key>
Chosen<Key> Selector<Key>::choose(const KeyRow<Key>& row, Range columns, int32_t k, int worker) const {
  if (k == 0) return {};
  // A worker that has company gets one part, so it stays in its own memory.
  const int32_t parts = std::min({parts_for(columns.size(), k), workers_, available_workers()});
  Chosen<Key> results[kMaxRowParts];
  parallel_for(parts, [&](int64_t part) {
    Shortlist<Key> shortlist(memory_.row(worker + part), capacity_, k);
    shortlist.scan(row, part_of(columns, parts, part));
    results[part] = shortlist.list();
  });
  Shortlist<Key> merged(results[0], capacity_, k);
  for (int32_t part = 1; part < parts; ++part) merged.absorb(results[part]);
  return merged.list();
}

template class Selector<float>;
template class Selector<int64_t>;

}  // namespace sparsemla::cpu
