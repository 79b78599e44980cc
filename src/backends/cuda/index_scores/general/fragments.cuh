// Index keys and queries as MMA operands. Four lanes share a row and take its pieces in turn. The order of channels
// does not matter to a dot product, so a lane's channels simply fill its places in one MMA after the other.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/primitives/chunks.cuh"
#include "backends/cuda/primitives/upconvert.cuh"
#include "backends/cuda/primitives/warp.cuh"
#include "formats/cache_view.h"

namespace sparsemla::gpu::index_scores::general {

// A lane's quarter of a row of kBytes, in pieces of up to kMostBytes. Zeros for a null row.
template <int kBytes, int kMostBytes = 16>
struct QuarterRow {
  static constexpr int kWords = kBytes / 16;
  static constexpr int kPieceWords = min_of(kWords, kMostBytes / 4);

  uint32_t words[kWords] = {};

  __device__ __forceinline__ void load(const void* row) {
    if (row == nullptr) return;
#pragma unroll
    for (int word = 0; word < kWords; word += kPieceWords) {
      const auto piece =
          StoredChunk<DType::kFloat32, kPieceWords>::load(row, 4 * word + lane_index() % 4 * kPieceWords);
#pragma unroll
      for (int i = 0; i < kPieceWords; ++i) words[word + i] = piece.words[i];
    }
  }
};

// A format has kPairs pairs of 16-bit values for each lane. A Key's `load` does not wait for memory, and its `convert`
// is for a whole warp. `scaled` turns the weighted sum of its products into a score.

template <int kWidth>
struct Bf16Format {
  static constexpr DType kMmaType = DType::kBFloat16;
  static constexpr int kPairs = kWidth / 8;

  struct Key {
    QuarterRow<2 * kWidth> stored;

    __device__ __forceinline__ void load(const CacheView& cache, Entry entry) {
      stored.load(entry.valid() ? cache.row(entry) : nullptr);
    }
    __device__ __forceinline__ void convert(uint32_t (&pairs)[kPairs]) const { memcpy(pairs, &stored, sizeof(pairs)); }
    __device__ __forceinline__ static float scaled(float sum) { return sum; }
  };

  __device__ __forceinline__ static void load_query(const void* row, uint32_t (&pairs)[kPairs]) {
    Key query;
    query.stored.load(row);
    query.convert(pairs);
  }
};

template <int kWidth>
struct E4m3Format {
  static constexpr DType kMmaType = DType::kFloat16;
  static constexpr int kPairs = kWidth / 8;

  struct Key {
    QuarterRow<kWidth> stored;
    float scale = 0.0F;

    __device__ __forceinline__ void load(const CacheView& cache, Entry entry) {
      stored.load(entry.valid() ? cache.row(entry) : nullptr);
      if (entry.valid()) scale = cache.group_scale(entry, 0);
    }
    __device__ __forceinline__ void convert(uint32_t (&pairs)[kPairs]) const {
#pragma unroll
      for (int word = 0; word < kPairs / 2; ++word)
        upconvert_word(stored.words[word], pairs[2 * word], pairs[2 * word + 1]);
    }
    __device__ __forceinline__ float scaled(float sum) const { return sum * scale; }
  };

  __device__ __forceinline__ static void load_query(const void* row, uint32_t (&pairs)[kPairs]) {
    Key query;
    query.stored.load(row);
    query.convert(pairs);
  }
};

// A lane has one scale group of 32 channels. It scales them relative to the largest group that is not all zeros. bf16
// then holds every group exactly that is at most 2^125 times smaller.
struct E2m1Format {
  static constexpr DType kMmaType = DType::kBFloat16;
  static constexpr int kPairs = 16;

  struct Key {
    QuarterRow<64> stored;
    int32_t exponent = 0;  // Biased: first the group's, and after `convert` the largest.

    __device__ __forceinline__ void load(const CacheView& cache, Entry entry) {
      stored.load(entry.valid() ? cache.row(entry) : nullptr);
      if (entry.valid()) exponent = static_cast<uint8_t>(cache.row_scales(entry)[lane_index() % 4]);
    }

    __device__ __forceinline__ void convert(uint32_t (&pairs)[kPairs]) {
      const uint32_t(&words)[4] = stored.words;
      const bool counts = ((words[0] | words[1] | words[2] | words[3]) & 0x77777777) != 0 || exponent == kNanExponent;
      const int32_t own = counts ? exponent : 0;
      exponent = max(own, __shfl_xor_sync(kAllLanes, own, 1));
      exponent = max(exponent, __shfl_xor_sync(kAllLanes, exponent, 2));
      // With its fields in those of bf16, an e2m1 value is 2^126 too small.
      const uint32_t factors = ptx::bf16_power_twice(max(126 + own - exponent, -126));
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const uint32_t nibbles = words[pair / 4] >> pair % 4 * 4;  // Channels 4 apart.
        pairs[pair] =
            ptx::multiply_pairs<kMmaType>((nibbles & 0x00070007) << 6 | (nibbles & 0x00080008) << 12, factors);
      }
    }

    __device__ __forceinline__ float scaled(float sum) const {
      return exponent == kNanExponent ? kNaN : sum * e8m0_to_float(static_cast<uint8_t>(exponent));
    }
  };

  __device__ __forceinline__ static void load_query(const void* row, uint32_t (&pairs)[kPairs]) {
    QuarterRow<128, 32> stored;
    stored.load(row);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const auto channel = [&](int word) {
        return e4m3_to_float(static_cast<uint8_t>(stored.words[word] >> pair % 4 * 8));
      };
      pairs[pair] = ptx::pack_pair<kMmaType>(channel(pair / 4 * 2), channel(pair / 4 * 2 + 1));
    }
  }

 private:
  static constexpr int32_t kNanExponent = 255;
};

}  // namespace sparsemla::gpu::index_scores::general
