#include "backends/cpu/simd/index_tile.h"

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

void decode_head(const uint8_t* from, int width, float* words) { decode_words(from, width, multiplies_pairs(), words); }

void pack_index_query(const uint8_t* q, int64_t head_stride, int width, const float* weights, PackedIndexQuery& query) {
  QueryPanels& panels = query.panels;
  panels.depth = multiplies_pairs() ? width / 2 : width;
  float buffer[kMaxIndexWidth];
  panels.fill(buffer, [&](int head, float* words) { decode_head(q + head * head_stride, width, words); });
  for (int head = 0; head < panels.padded_heads(); ++head) {
    query.weights[head] = head < panels.heads ? weights[head] * (kE4m3Factor * kE4m3Factor) : 0.0F;
  }
}

void decode_index_keys(const uint8_t* const* keys, int count, int width, IndexTile& tile) {
  const bool pairs = multiplies_pairs();
  for (int key = 0; key < count; ++key) decode_words(keys[key], width, pairs, tile.words[key]);
  for (int key = count; key % kKeyStrip != 0; ++key) std::fill_n(tile.words[key], width, 0.0F);
  tile.count = count;
}

void score_index_tile(const IndexTile& tile, const PackedIndexQuery& query, float* sums) {
  alignas(64) float dots[IndexTile::kKeys * kMaxHeads];
  const auto* keys = reinterpret_cast<const float*>(tile.words);
  if (multiplies_pairs()) {
    dot_keys<PairProduct, kMaxIndexWidth>(keys, tile.count, query.panels, dots);
  } else {
    dot_keys<FloatProduct, kMaxIndexWidth>(keys, tile.count, query.panels, dots);
  }
  const int heads = query.panels.heads;
  const int64_t stride = query.panels.padded_heads();
  const float* weights = query.weights;
  for (int key = 0; key < tile.count; ++key) {
    Floats sum = hn::Zero(kF32);
    for (int head = 0; head < heads; head += kLanes) {
      const Floats dot = load(dots + key * stride + head);
      // Unlike Max, this keeps NaN on every target.
      sum = hn::MulAdd(hn::IfThenZeroElse(hn::Lt(dot, hn::Zero(kF32)), dot), load(weights + head), sum);
    }
    sums[key] = sum_of_lanes(sum);
  }
}

}  // namespace sparsemla::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsemla::cpu {

HWY_EXPORT(pack_index_query);
HWY_EXPORT(decode_index_keys);
HWY_EXPORT(score_index_tile);

void pack_index_query(const uint8_t* q, int64_t head_stride, int width, const float* weights, PackedIndexQuery& query) {
  HWY_DYNAMIC_DISPATCH(pack_index_query)(q, head_stride, width, weights, query);
}

void decode_index_keys(const uint8_t* const* keys, int count, int width, IndexTile& tile) {
  HWY_DYNAMIC_DISPATCH(decode_index_keys)(keys, count, width, tile);
}

void score_index_tile(const IndexTile& tile, const PackedIndexQuery& query, float* sums) {
  HWY_DYNAMIC_DISPATCH(score_index_tile)(tile, query, sums);
}

}  // namespace sparsemla::cpu
#endif
