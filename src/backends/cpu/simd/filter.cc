#include "backends/cpu/simd/filter.h"

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/filter.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsemla::cpu::HWY_NAMESPACE {

template <class Key>
struct Filters {
  using Tag = hn::ScalableTag<Key>;
  using Keys = hn::Vec<Tag>;

  static constexpr Tag kTag{};
  static constexpr int kStep = static_cast<int>(hn::MaxLanes(kTag));
  static constexpr int kStride = 4 * kStep;  // What a loop covers between two branches.

  static HWY_INLINE hn::Mask<Tag> at_least(const Key* keys, Key floor) {
    if constexpr (std::is_floating_point_v<Key>) {
      return hn::Ge(hn::LoadU(kTag, keys), hn::Set(kTag, floor));
    } else {
      return hn::Not(hn::Lt(hn::LoadU(kTag, keys), hn::Set(kTag, floor)));
    }
  }

  static HWY_INLINE bool stride_reaches(const Key* keys, Key floor) {
    auto any = at_least(keys, floor);
#pragma GCC unroll 4
    for (int at = kStep; at < kStride; at += kStep) any = hn::Or(any, at_least(keys + at, floor));
    return !hn::AllFalse(kTag, any);
  }

  static void fold_maxima(const Key* keys, int count, int groups, Key* maxima) {
    for (int first = 0; first + kStride <= count; first += kStride) {
      Key* group = maxima + (first & (groups - 1));
#pragma GCC unroll 4
      for (int at = 0; at < kStride; at += kStep) {
        const Keys key = hn::LoadU(kTag, keys + first + at);
        const Keys maximum = hn::LoadU(kTag, group + at);
        hn::StoreU(hn::IfThenElse(hn::Gt(key, maximum), key, maximum), kTag, group + at);
      }
    }
  }

  static int64_t count_at_least(const Key* keys, int64_t count, Key floor) {
    size_t found = 0;
    int64_t at = 0;
    for (; at + kStep <= count; at += kStep) found += hn::CountTrue(kTag, at_least(keys + at, floor));
    for (; at < count; ++at) found += keys[at] >= floor ? 1 : 0;
    return static_cast<int64_t>(found);
  }

  static int keep_at_least(const Key* keys, int count, int32_t first_column, Key floor, Key* kept,
                           ColumnOf<Key>* columns) {
    constexpr hn::RebindToSigned<Tag> kColumnTag;
    const auto lanes = hn::Iota(kColumnTag, 0);
    int size = 0;
    int first = 0;
    for (; first + kStride <= count; first += kStride) {
      if (!stride_reaches(keys + first, floor)) continue;
      for (int at = first; at < first + kStride; at += kStep) {
        const auto keep = at_least(keys + at, floor);
        const auto column = hn::Add(lanes, hn::Set(kColumnTag, first_column + at));
        store_kept(kTag, hn::LoadU(kTag, keys + at), keep, kept + size);
        store_kept(kColumnTag, column, hn::RebindMask(kColumnTag, keep), columns + size);
        size += static_cast<int>(hn::CountTrue(kTag, keep));
      }
    }
    for (int at = first; at < count; ++at) {
      kept[size] = keys[at];
      columns[size] = first_column + at;
      size += keys[at] >= floor ? 1 : 0;
    }
    return size;
  }

  static int find(const Key* keys, int count, Key wanted) {
    const Keys target = hn::Set(kTag, wanted);
    int at = 0;
    while (at + kStep <= count && hn::AllFalse(kTag, hn::Eq(hn::LoadU(kTag, keys + at), target))) at += kStep;
    while (at < count && keys[at] != wanted) ++at;
    return at;
  }

  static constexpr KeyFilters<Key> kTable{fold_maxima, count_at_least, keep_at_least, find};
};

const KeyFilters<float>* float_filters() { return &Filters<float>::kTable; }
const KeyFilters<int64_t>* integer_filters() { return &Filters<int64_t>::kTable; }

}  // namespace sparsemla::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsemla::cpu {

HWY_EXPORT(float_filters);
HWY_EXPORT(integer_filters);

template <>
const KeyFilters<float>& key_filters() {
  return *HWY_DYNAMIC_DISPATCH(float_filters)();
}

template <>
const KeyFilters<int64_t>& key_filters() {
  return *HWY_DYNAMIC_DISPATCH(integer_filters)();
}

}  // namespace sparsemla::cpu
#endif
