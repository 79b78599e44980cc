#include "backends/cpu/simd/index_tile.h"

#include "backends/cpu/simd/convert.h"
#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/index_tile.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsemla::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_AVX3

// e4m3 values and their products are exact in bf16 pairs, which AMD cores multiply at twice the rate of f32.
// Intel's have the instruction too, but run it no faster than two f32 ones.
bool multiplies_pairs() {
  static const bool answer = __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
  return answer;
}

struct PairProduct {
  static HWY_INLINE Floats add(Floats a, Floats b, Floats sum) {
    // Highway 1.0 has no target with this instruction.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};

#else

constexpr bool multiplies_pairs() { return false; }
using PairProduct = FloatProduct;

#endif

// Which channels share a word does not matter, since queries and keys both pass through here.
HWY_INLINE void decode_words(const uint8_t* from, int width, bool pairs, float* words) {
  if (!pairs) {
    for (int word = 0; word < width; word += kLanes) store(load_small_e4m3(from + word), words + word);
    return;
  }
  const int depth = width / 2;
  for (int word = 0; word < depth; word += kLanes) {
    const auto low = hn::ShiftRight<16>(hn::BitCast(kU32, load_small_e4m3(from + word)));
    store(hn::Or(hn::BitCast(kF32, low), load_small_e4m3(from + depth + word)), words + word);
  }
}

// The instruction for pairs flushes subnormals, which bf16 keys may hold.
bool takes_pairs(DType dtype) { return dtype == DType::kFloat8E4M3 && multiplies_pairs(); }

int index_depth(const Layout& layout) { return layout.width() / (takes_pairs(formats::key_type(layout)) ? 2 : 1); }

void decode_head(const uint8_t* from, DType dtype, int width, float* words) {
  if (dtype != DType::kFloat8E4M3) return widen(from, dtype, width, words);
  decode_words(from, width, multiplies_pairs(), words);
}

void pack_index_query(const uint8_t* q, int64_t head_stride, const Layout& layout, const float* weights,
                      const PackedIndexQuery& query) {
  const DType dtype = formats::key_type(layout);
  const int width = layout.width();
  const QueryPanels& panels = query.panels;
  float buffer[formats::kWidestIndexKey];
  panels.fill(buffer, [&](int head, float* words) { decode_head(q + head * head_stride, dtype, width, words); });
  const float factor = dtype == DType::kFloat8E4M3 ? kE4m3Factor * kE4m3Factor : 1.0F;
  for (int head = 0; head < panels.heads; ++head)
    query.weights[head] = weights != nullptr ? weights[head] * factor : factor;
  std::fill(query.weights + panels.heads, query.weights + panels.padded_heads(), 0.0F);
}

void decode_index_keys(const uint8_t* const* keys, int count, const Layout& layout, IndexTile& tile) {
  const int width = layout.width();
  tile.dtype = formats::key_type(layout);
  tile.count = count;
  for (int key = 0; key < count; ++key) decode_head(keys[key], tile.dtype, width, tile.words[key]);
  for (int key = count; key % kKeyStrip != 0; ++key) std::fill_n(tile.words[key], width, 0.0F);
}

void multiply_index_tile(const IndexTile& tile, const PackedIndexQuery& query, IndexProducts& products) {
  const auto* keys = reinterpret_cast<const float*>(tile.words);
  products.count = tile.count;
  if (takes_pairs(tile.dtype)) {
    dot_keys<PairProduct, IndexTile::kKeyStride>(keys, tile.count, query.panels, products.dots);
  } else {
    dot_keys<FloatProduct, IndexTile::kKeyStride>(keys, tile.count, query.panels, products.dots);
  }
}

void sum_index_products(const IndexProducts& products, const PackedIndexQuery& query, Range heads, bool relu,
                        float* sums) {
  const int64_t stride = query.panels.padded_heads();
  const float* weights = query.weights;
  const float least = relu ? 0.0F : -kInfinity;
  // A vector may run on into the padding, which weighs nothing, but not into another group's heads.
  const bool by_vectors = heads.size() == query.panels.heads || heads.size() % kLanes == 0;
  for (int key = 0; key < products.count; ++key) {
    const float* dots = products.dots + key * stride;
    if (!by_vectors) {
      float sum = 0.0F;
      for (int head = heads.begin; head < heads.end; ++head) sum += std::max(dots[head], least) * weights[head];
      sums[key] = sum;
      continue;
    }
    Floats sum = hn::Zero(kF32);
    for (int head = heads.begin; head < heads.end; head += kLanes) {
      const Floats dot = load(dots + head);
      // Unlike Max, this keeps NaN on every target.
      sum = hn::MulAdd(hn::IfThenZeroElse(hn::Lt(dot, splat(least)), dot), load(weights + head), sum);
    }
    sums[key] = sum_of_lanes(sum);
  }
}

}  // namespace sparsemla::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsemla::cpu {

HWY_EXPORT(index_depth);
HWY_EXPORT(pack_index_query);
HWY_EXPORT(decode_index_keys);
HWY_EXPORT(multiply_index_tile);
HWY_EXPORT(sum_index_products);

int index_depth(const Layout& layout) { return HWY_DYNAMIC_DISPATCH(index_depth)(layout); }

void pack_index_query(const uint8_t* q, int64_t head_stride, const Layout& layout, const float* weights,
                      const PackedIndexQuery& query) {
  HWY_DYNAMIC_DISPATCH(pack_index_query)(q, head_stride, layout, weights, query);
}

void decode_index_keys(const uint8_t* const* keys, int count, const Layout& layout, IndexTile& tile) {
  HWY_DYNAMIC_DISPATCH(decode_index_keys)(keys, count, layout, tile);
}

void multiply_index_tile(const IndexTile& tile, const PackedIndexQuery& query, IndexProducts& products) {
  HWY_DYNAMIC_DISPATCH(multiply_index_tile)(tile, query, products);
}

void sum_index_products(const IndexProducts& products, const PackedIndexQuery& query, Range heads, bool relu,
                        float* sums) {
  HWY_DYNAMIC_DISPATCH(sum_index_products)(products, query, heads, relu, sums);
}

}  // namespace sparsemla::cpu
#endif
