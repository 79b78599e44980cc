// The register-tiled matrix product behind index scores and attention. Included once for each target.
#if defined(SPARSEMLA_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARSEMLA_PRODUCTS_INL_H
#undef SPARSEMLA_PRODUCTS_INL_H
#else
#define SPARSEMLA_PRODUCTS_INL_H
#endif

#include "backends/cpu/simd/lanes-inl.h"
#include "backends/cpu/simd/panels.h"

HWY_BEFORE_NAMESPACE();
namespace sparsemla::cpu::HWY_NAMESPACE {

// The widest tile, in vectors: 4 with 32 registers, 2 with 16.
constexpr int kTileVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

struct FloatProduct {
  static HWY_INLINE Floats add(Floats a, Floats b, Floats sum) { return hn::MulAdd(a, b, sum); }
};

// kRows x kVectors sums that stay in registers. Each adds its terms in order, so the tile's shape changes no bit.
template <int kRows, int kVectors>
class ProductTile {
 public:
  HWY_INLINE ProductTile() {
#pragma GCC unroll 24
    for (int cell = 0; cell < kCells; ++cell) sums_[cell] = hn::Zero(kF32);
  }

  // Adds left[row * kLeftStride] times the vector at right[vector] + offset, for every row and vector.
  template <class Product, int kLeftStride>
  HWY_INLINE void add(const float* left, const float* const (&right)[kVectors], int64_t offset) {
    Floats columns[kVectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) columns[vector] = load(right[vector] + offset);
#pragma GCC unroll 24
    for (int cell = 0; cell < kCells; ++cell) {
      const Floats factor = splat(left[cell / kVectors * kLeftStride]);
      sums_[cell] = Product::add(factor, columns[cell % kVectors], sums_[cell]);
    }
  }

  HWY_INLINE void write(float* to, int64_t stride) const {
#pragma GCC unroll 24
    for (int cell = 0; cell < kCells; ++cell) store(sums_[cell], to + offset_of(cell, stride));
  }

  // to[row] = to[row] * factors[row] + sums[row]
  HWY_INLINE void blend_into(float* to, int64_t stride, const float* factors) const {
#pragma GCC unroll 24
    for (int cell = 0; cell < kCells; ++cell) {
      float* address = to + offset_of(cell, stride);
      store(hn::MulAdd(load(address), splat(factors[cell / kVectors]), sums_[cell]), address);
    }
  }

 private:
  static constexpr int kCells = kRows * kVectors;

  static HWY_INLINE int64_t offset_of(int cell, int64_t stride) {
    return cell / kVectors * stride + int64_t{cell % kVectors} * kLanes;
  }

  Floats sums_[kCells];
};

// dots[key][head] for kVectors vectors of heads, from `head` on.
template <class Product, int kKeyStride, int kVectors>
HWY_NOINLINE void dot_head_vectors(const float* keys, int key_count, const QueryPanels& queries, int head,
                                   float* dots) {
  constexpr int kKeys = kVectors == kTileVectors ? kKeyStrip / 2 : kKeyStrip;
  const float* panels[kVectors];
  for (int vector = 0; vector < kVectors; ++vector) panels[vector] = queries.at(head + vector * kLanes, 0);
  const int64_t depth = queries.depth;
  const int64_t stride = queries.padded_heads();
  for (int64_t key = 0; key < key_count; key += kKeys) {
    ProductTile<kKeys, kVectors> tile;
    for (int64_t word = 0; word < depth; ++word) {
      tile.template add<Product, kKeyStride>(keys + key * kKeyStride + word, panels, word * kPanelHeads);
    }
    tile.write(dots + key * stride + head, stride);
  }
}

// dots[key][head] = keys[key] . queries[head], in rows of padded_heads(). Both arrays hold whole strips of keys.
template <class Product, int kKeyStride>
HWY_INLINE void dot_keys(const float* keys, int key_count, const QueryPanels& queries, float* dots) {
  for (int head = 0; head < queries.heads;) {
    const int vectors = ceil_div(queries.heads - head, kLanes);
    if (vectors >= kTileVectors) {
      dot_head_vectors<Product, kKeyStride, kTileVectors>(keys, key_count, queries, head, dots);
      head += kTileVectors * kLanes;
    } else if (vectors >= 2) {
      dot_head_vectors<Product, kKeyStride, 2>(keys, key_count, queries, head, dots);
      head += 2 * kLanes;
    } else {
      dot_head_vectors<Product, kKeyStride, 1>(keys, key_count, queries, head, dots);
      head += kLanes;
    }
  }
}

}  // namespace sparsemla::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
