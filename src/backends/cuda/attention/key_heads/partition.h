// How attention over several key heads cuts a list of keys into tiles and KV splits, from the device's values.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace sparsemla::gpu::attention::key_heads {

// The key tiles that hold a list's first keys or a later range, in order. Tile t starts at place t * tile_keys, so a
// key's tile does not depend on the mask or on other tokens.
class KeyTiles {
 public:
  KeyTiles() = default;

  SPARSEMLA_PORTABLE KeyTiles(int32_t first_keys, Range others, int32_t tile_keys)
      : leading_(ceil_div(first_keys, tile_keys)), count_(leading_) {
    if (others.empty()) return;
    skipped_ = max_of(others.begin / tile_keys - leading_, 0);
    count_ = max_of(ceil_div(others.end, tile_keys) - skipped_, leading_);
  }

  SPARSEMLA_PORTABLE int32_t count() const { return count_; }
  SPARSEMLA_PORTABLE int32_t at(int32_t step) const { return step < leading_ ? step : step + skipped_; }

  // How many of them come before `tile`.
  SPARSEMLA_PORTABLE int32_t before(int32_t tile) const {
    return min_of(tile <= leading_ ? tile : max_of(tile - skipped_, leading_), count_);
  }

 private:
  int32_t leading_ = 0;
  int32_t count_ = 0;
  int32_t skipped_ = 0;
};

// The tensor cores truncate each sum, so a longer split would lose accuracy.
inline constexpr int32_t kMaxSplitKeys = 65536;

// The KV splits of batch_invariant lie at fixed places. Their size doubles every 16 splits, so that one request of any
// length has enough of them, and a long one not too many.
struct FixedSplits {
  static constexpr int32_t kLeastKeys = 512;
  static constexpr int32_t kPerSize = 16;

  SPARSEMLA_PORTABLE static int32_t first_place(int32_t split) {
    int32_t place = 0;
    int32_t keys = kLeastKeys;
    for (; split >= kPerSize && keys < kMaxSplitKeys; split -= kPerSize, keys *= 2) place += kPerSize * keys;
    return place + split * keys;
  }

  SPARSEMLA_PORTABLE static int32_t split_of(int32_t place) {
    int32_t split = 0;
    int32_t keys = kLeastKeys;
    for (; place >= kPerSize * keys && keys < kMaxSplitKeys; split += kPerSize, keys *= 2) place -= kPerSize * keys;
    return split + place / keys;
  }
};

struct Split {
  int32_t count = 1;  // Of the list's splits. CTAs beyond them have nothing to do.
  Range steps;        // Of its KeyTiles.
};

struct SplitRule {
  bool fixed = false;
  int32_t wanted = 1;       // Otherwise a list gets this many equal splits,
  int32_t least_tiles = 1;  // or fewer if they would be shorter than this.

  // For lists of up to `places`.
  int32_t most_splits(int32_t places) const {
    return fixed ? FixedSplits::split_of(max_of(places - 1, 0)) + 1 : max_of(wanted, ceil_div(places, kMaxSplitKeys));
  }

  SPARSEMLA_PORTABLE Split split(const KeyTiles& tiles, int32_t tile_keys, int32_t number) const {
    const int32_t count = tiles.count();
    if (count == 0) return {};
    if (fixed) {
      const int32_t first = FixedSplits::split_of(tiles.at(0) * tile_keys);
      const auto step = [&](int32_t split) { return tiles.before(FixedSplits::first_place(split) / tile_keys); };
      return {FixedSplits::split_of(tiles.at(count - 1) * tile_keys) - first + 1,
              {step(first + number), step(first + number + 1)}};
    }
    const int32_t splits = max_of(min_of(wanted, count / least_tiles), ceil_div(count, kMaxSplitKeys / tile_keys));
    const int32_t steps = ceil_div(count, splits);
    return {ceil_div(count, steps), {number * steps, min_of((number + 1) * steps, count)}};
  }
};

}  // namespace sparsemla::gpu::attention::key_heads
