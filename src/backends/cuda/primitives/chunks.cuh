// A chunk is the run of consecutive channels that one thread holds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/cuda/ptx/pairs.cuh"
#include "backends/cuda/runtime/launch.cuh"
#include "core/numbers.h"
#include "core/views.h"

namespace sparsemla::gpu {

template <int kChannels>
struct Chunk {
  float values[kChannels];
};

// The first of the four values is in the low byte.
__device__ __forceinline__ uint32_t pack_e4m3_word(const float* values) {
  uint32_t word = 0;
#if __CUDA_ARCH__ >= 890
  word = ptx::f32x4_to_e4m3x4(values);
#else
#pragma unroll
  for (int index = 0; index < 4; ++index) word |= uint32_t{float_to_e4m3(values[index])} << 8 * index;
#endif
  return word;
}

// A chunk as memory holds it. Loading one does not wait for memory; unpacking it does.
template <DType kType, int kChannels>
struct StoredChunk {
  static constexpr int kElementBytes = size_of(kType);
  static constexpr int kWords = kChannels * kElementBytes / 4;

  uint32_t words[kWords];

  // One of its runs of kRun channels.
  template <int kRun>
  __device__ __forceinline__ StoredChunk<kType, kRun> run(int number) const {
    StoredChunk<kType, kRun> part;
    memcpy(part.words, words + number * part.kWords, sizeof(part.words));
    return part;
  }

  // The chunk at `channel` of a row. Any row aligned to its elements works, and a better aligned one is faster.
  // With kAligned the caller vouches for 16 bytes.
  template <bool kAligned = false>
  __device__ __forceinline__ static StoredChunk load(const void* row, uint32_t channel) {
    const std::byte* address = static_cast<const std::byte*>(row) + channel * kElementBytes;
    StoredChunk stored;
    if (kAligned || is_aligned(address)) {
      const auto* vectors = reinterpret_cast<const Vector*>(address);
#pragma unroll
      for (int index = 0; index < kWords / kVectorWords; ++index) {
        const Vector vector = vectors[index];
        memcpy(stored.words + index * kVectorWords, &vector, sizeof(vector));
      }
    } else {
      stored = {};
#pragma unroll
      for (int index = 0; index < kChannels; ++index) {
        stored.words[index / kPerWord] |= uint32_t{reinterpret_cast<const Element*>(address)[index]} << shift_of(index);
      }
    }
    return stored;
  }

  template <bool kAligned = false>
  __device__ __forceinline__ void store(void* row, uint32_t channel) const {
    std::byte* address = static_cast<std::byte*>(row) + channel * kElementBytes;
    if (kAligned || is_aligned(address)) {
#pragma unroll
      for (int index = 0; index < kWords / kVectorWords; ++index) {
        Vector vector;
        memcpy(&vector, words + index * kVectorWords, sizeof(vector));
        reinterpret_cast<Vector*>(address)[index] = vector;
      }
    } else {
#pragma unroll
      for (int index = 0; index < kChannels; ++index) {
        reinterpret_cast<Element*>(address)[index] = static_cast<Element>(words[index / kPerWord] >> shift_of(index));
      }
    }
  }

  __device__ __forceinline__ static StoredChunk pack(const Chunk<kChannels>& chunk) {
    StoredChunk stored;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const float* values = chunk.values + word * kPerWord;
      if constexpr (kType == DType::kFloat32) {
        stored.words[word] = __float_as_uint(values[0]);
      } else if constexpr (kType == DType::kFloat8E4M3) {
        stored.words[word] = pack_e4m3_word(values);
      } else {
        stored.words[word] = ptx::pack_pair<kType>(values[0], values[1]);
      }
    }
    return stored;
  }

  __device__ __forceinline__ Chunk<kChannels> unpack() const {
    Chunk<kChannels> chunk;
#pragma unroll
    for (int index = 0; index < kChannels; ++index) {
      const uint32_t word = words[index / kPerWord];
      if constexpr (kType == DType::kFloat32) {
        chunk.values[index] = __uint_as_float(word);
      } else if constexpr (kType == DType::kFloat8E4M3) {
        chunk.values[index] = e4m3_to_float(static_cast<uint8_t>(word >> shift_of(index)));
      } else {
        chunk.values[index] = index % 2 == 0 ? ptx::unpack_pair<kType>(word).x : ptx::unpack_pair<kType>(word).y;
      }
    }
    return chunk;
  }

 private:
  static constexpr int kPerWord = 4 / kElementBytes;
  static constexpr int kVectorWords = min_of(kWords, 4);

  using Element = std::conditional_t<kPerWord == 1, uint32_t, std::conditional_t<kPerWord == 2, uint16_t, uint8_t>>;
  using Vector = std::conditional_t<kVectorWords == 4, uint4, std::conditional_t<kVectorWords == 2, uint2, uint32_t>>;

  __device__ __forceinline__ static int shift_of(int index) { return index % kPerWord * kElementBytes * 8; }
  __device__ __forceinline__ static bool is_aligned(const void* address) {
    return reinterpret_cast<uintptr_t>(address) % sizeof(Vector) == 0;
  }
};

template <DType kType, int kChannels>
__device__ __forceinline__ void store_as(void* row, int32_t channel, const Chunk<kChannels>& chunk) {
  StoredChunk<kType, kChannels>::pack(chunk).store(row, channel);
}

// Whether every row may be moved 16 bytes at a time.
inline bool rows_aligned(const AnyRows& rows) {
  return (reinterpret_cast<uintptr_t>(rows.data) | rows.strides[0] | rows.strides[1] | rows.strides[2]) % 16 == 0;
}

// Calls `use` with f32, bf16 or fp16 as a compile-time constant.
template <class Use>
Status with_float_type(DType dtype, const Use& use) {
  if (dtype == DType::kBFloat16) return use(std::integral_constant<DType, DType::kBFloat16>{});
  if (dtype == DType::kFloat16) return use(std::integral_constant<DType, DType::kFloat16>{});
  return use(std::integral_constant<DType, DType::kFloat32>{});
}

}  // namespace sparsemla::gpu
