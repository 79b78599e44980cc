// A chunk is the run of consecutive channels that one thread holds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/common/pairs.cuh"
#include "core/numbers.h"

namespace sparsemla::gpu::rowwise {

template <int kChannels>
struct Chunk {
  float values[kChannels];

  // One of its runs of kRun channels.
  template <int kRun>
  __device__ __forceinline__ Chunk<kRun> run(int number) const {
    Chunk<kRun> part;
#pragma unroll
    for (int index = 0; index < kRun; ++index) part.values[index] = values[number * kRun + index];
    return part;
  }
};

// The first value is in the low byte.
__device__ __forceinline__ uint32_t pack_e4m3_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
#else
  return float_to_e4m3(first) | uint32_t{float_to_e4m3(second)} << 8;
#endif
}

// A chunk as memory holds it. Loading one does not wait for memory; unpacking it does.
template <DType kType, int kChannels>
struct StoredChunk {
  static constexpr int kElementBytes = size_of(kType);
  static constexpr int kWords = kChannels * kElementBytes / 4;

  uint32_t words[kWords];

  // The chunk at `channel` of a row. Any row aligned to its elements works, and a better aligned one is faster.
  // With kAligned the caller vouches for 16 bytes.
  template <bool kAligned = false>
  __device__ __forceinline__ static StoredChunk load(const void* row, int32_t channel) {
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
  __device__ __forceinline__ void store(void* row, int32_t channel) const {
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
        stored.words[word] = pack_e4m3_pair(values[0], values[1]) | pack_e4m3_pair(values[2], values[3]) << 16;
      } else {
        stored.words[word] = pack_pair<kType>(values[0], values[1]);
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
        chunk.values[index] = index % 2 == 0 ? unpack_pair<kType>(word).x : unpack_pair<kType>(word).y;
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

template <DType kType, int kChannels>
__device__ __forceinline__ Chunk<kChannels> rounded_to(const Chunk<kChannels>& chunk) {
  return StoredChunk<kType, kChannels>::pack(chunk).unpack();
}

// Calls `use` with f32, bf16 or fp16 as a compile-time constant.
template <class Use>
Status with_float_type(DType dtype, const Use& use) {
  if (dtype == DType::kBFloat16) return use(std::integral_constant<DType, DType::kBFloat16>{});
  if (dtype == DType::kFloat16) return use(std::integral_constant<DType, DType::kFloat16>{});
  return use(std::integral_constant<DType, DType::kFloat32>{});
}

}  // namespace sparsemla::gpu::rowwise
