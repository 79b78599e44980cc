#include "backends/cpu/simd/index_tile.h"

#include "backends/cpu/simd/convert.h"
#include "backends/cpu/simd/targets.h"
#include "formats/index_fp4.h"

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

// Like Fp4Channels, it gives values that are too small by kE4m3Factor.
struct E4m3Channels {
  const uint8_t* codes;

  HWY_INLINE Floats at(int first) const { return load_small_e4m3(codes + first); }
};

// An index_fp4 key over its largest scale. The quotients are exact in bf16.
class Fp4Channels {
 public:
  HWY_INLINE Fp4Channels(const uint8_t* codes, const uint8_t* exponents) : codes_(codes) {
    // A group of zeros adds nothing to the key's norm, so its scale must not push the others out of range.
    int top = 0;
    for (int group = 0; group < kGroups; ++group) {
      if (exponents[group] == kNanExponent || !is_zero(group)) top = std::max<int>(top, exponents[group]);
    }
    for (int group = 0; group < kGroups; ++group) {
      const int gap = std::max(top - exponents[group], 0);
      factors_[group] = gap <= kWidestGap ? power_of_two(-gap) / kE4m3Factor : 0.0F;
    }
    scale_ = top == kNanExponent ? kNaN : e8m0_to_float(static_cast<uint8_t>(top));
  }

  HWY_INLINE float scale() const { return scale_; }
  HWY_INLINE Floats at(int first) const {
    return hn::Mul(load_e2m1(codes_, first), splat(factors_[first / kGroupChannels]));
  }

 private:
  static constexpr int kGroups = formats::kIndexFp4Layout.groups();
  static constexpr int kGroupChannels = formats::kIndexFp4Layout.scales.group_channels;
  static constexpr int kNanExponent = 0xFF;
  // The least channels here are 2^-17 for a query and 2^(-9 - gap) for a key, so no product is subnormal.
  static constexpr int kWidestGap = 100;

  HWY_INLINE bool is_zero(int group) const {
    uint64_t halves[2];
    static_assert(sizeof(halves) * 2 == kGroupChannels);
    std::memcpy(halves, codes_ + group * sizeof(halves), sizeof(halves));
    return ((halves[0] | halves[1]) & 0x7777'7777'7777'7777) == 0;
  }

  const uint8_t* codes_;
  float factors_[kGroups];
  float scale_;
};

// Which channels share a word does not matter, since queries and keys both pass through here.
template <class Channels>
HWY_INLINE void decode_words(const Channels& channels, int width, bool pairs, float* words) {
  if (!pairs) {
    for (int word = 0; word < width; word += kLanes) store(channels.at(word), words + word);
    return;
  }
  const int depth = width / 2;
  for (int word = 0; word < depth; word += kLanes) {
    const auto low = hn::ShiftRight<16>(hn::BitCast(kU32, channels.at(word)));
    store(hn::Or(hn::BitCast(kF32, low), channels.at(depth + word)), words + word);
  }
}

// The instruction for pairs flushes subnormals, which bf16 keys may hold.
bool takes_pairs(DType dtype) { return dtype == DType::kFloat8E4M3 && multiplies_pairs(); }

int index_depth(const Layout& layout) { return layout.width() / (takes_pairs(formats::query_type(layout)) ? 2 : 1); }

void decode_head(const uint8_t* from, DType dtype, int width, float* words) {
  if (dtype != DType::kFloat8E4M3) return widen(from, dtype, width, words);
  decode_words(E4m3Channels{from}, width, multiplies_pairs(), words);
}

void pack_index_query(const uint8_t* q, int64_t head_stride, const Layout& layout, const float* weights,
                      const PackedIndexQuery& query) {
  const DType dtype = formats::query_type(layout);
  const int width = layout.width();
  const QueryPanels& panels = query.panels;
  float buffer[formats::kWidestIndexKey];
  panels.fill(buffer, [&](int head, float* words) { decode_head(q + head * head_stride, dtype, width, words); });
  const float factor = dtype == DType::kFloat8E4M3 ? kE4m3Factor * kE4m3Factor : 1.0F;
  for (int head = 0; head < panels.heads; ++head)
    query.weights[head] = weights != nullptr ? weights[head] * factor : factor;
  std::fill(query.weights + panels.heads, query.weights + panels.padded_heads(), 0.0F);
}

// Products take whole strips, so the last is filled up with zeros.
HWY_INLINE void start_tile(int count, const Layout& layout, IndexTile& tile) {
  tile.dtype = formats::query_type(layout);
  tile.count = count;
  for (int key = count; key % kKeyStrip != 0; ++key) std::fill_n(tile.words[key], layout.width(), 0.0F);
}

void decode_index_keys(const uint8_t* const* keys, int count, const Layout& layout, IndexTile& tile) {
  const int width = layout.width();
  start_tile(count, layout, tile);
  for (int key = 0; key < count; ++key) decode_head(keys[key], tile.dtype, width, tile.words[key]);
}

void decode_fp4_keys(const uint8_t* const* keys, const uint8_t* const* exponents, int count, IndexTile& tile,
                     float* scales) {
  start_tile(count, formats::kIndexFp4Layout, tile);
  for (int key = 0; key < count; ++key) {
    const Fp4Channels channels(keys[key], exponents[key]);
    decode_words(channels, formats::kIndexFp4Layout.width(), multiplies_pairs(), tile.words[key]);
    scales[key] = channels.scale();
  }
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
HWY_EXPORT(decode_fp4_keys);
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

void decode_fp4_keys(const uint8_t* const* keys, const uint8_t* const* exponents, int count, IndexTile& tile,
                     float* scales) {
  HWY_DYNAMIC_DISPATCH(decode_fp4_keys)(keys, exponents, count, tile, scales);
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
