// The parts of the workers for the calls of known models. Their shapes are constants, so that each pair of a rotation
// lies within a lane.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/cache/prepare.cuh"
#include "backends/cuda/cache/row_writers.cuh"

namespace sparsemla::gpu::cache {

inline constexpr int kRopeChannels = 64;

// Whether there is no rotation, or a forward one of kRopeChannels.
inline bool is_usual(const RotationView& rotation) {
  return !rotation.given() || (rotation.channels.size() == kRopeChannels && !rotation.inverse);
}

// Makes ptxas 13.0 compute a row's address before pdl_wait. Not for the gains: every CTA would ask one L2 slice for
// them.
__device__ __forceinline__ void have_ready(const void* address) { ptx::prefetch_l2(address); }

// Four gains or biases of a norm, in any type.
class NormQuad {
 public:
  // Without data it gives ones if `is_gain`, and otherwise zeros.
  __device__ __forceinline__ NormQuad(const AnyRows& vector, int32_t channel, bool is_gain, bool unit_offset)
      : dtype_(vector.dtype), offset_(is_gain && (unit_offset || vector.data == nullptr) ? 1.0F : 0.0F) {
    if (vector.data != nullptr) address_ = vector.data + channel * (dtype_ == DType::kFloat32 ? 4 : 2);
  }

  __device__ __forceinline__ void load() {
    if (address_ == nullptr) return;
    low_ = reinterpret_cast<const uint2*>(address_)[0];
    if (dtype_ == DType::kFloat32) high_ = reinterpret_cast<const uint2*>(address_)[1];
  }

  __device__ __forceinline__ float4 values() const {
    Chunk<4> chunk = StoredChunk<DType::kFloat32, 4>{{low_.x, low_.y, high_.x, high_.y}}.unpack();
    if (dtype_ == DType::kBFloat16) chunk = StoredChunk<DType::kBFloat16, 4>{{low_.x, low_.y}}.unpack();
    if (dtype_ == DType::kFloat16) chunk = StoredChunk<DType::kFloat16, 4>{{low_.x, low_.y}}.unpack();
    const float* each = chunk.values;
    return {each[0] + offset_, each[1] + offset_, each[2] + offset_, each[3] + offset_};
  }

 private:
  const std::byte* address_ = nullptr;
  DType dtype_;
  float offset_;
  uint2 low_ = {};
  uint2 high_ = {};
};

// The angles of a lane's pairs in a rotation that is_usual: kRuns runs of kRun neighbouring pairs.
template <int kRun, int kRuns>
class PairAngles {
 public:
  __device__ __forceinline__ PairAngles(uint32_t first_pair, uint32_t step) : pairs_{first_pair, step} {}

  // Does not wait for memory. `table_row` is RotationView's.
  __device__ __forceinline__ void load(const RotationView& rotation, int32_t table_row) {
    rotates_ = table_row >= 0;
#pragma unroll
    for (int pair = 0; pair < kRun * kRuns; ++pair) cosines_.words[pair] = sines_.words[pair] = __float_as_uint(kNaN);
    if (static_cast<uint32_t>(table_row) >= static_cast<uint32_t>(rotation.table_rows)) return;
    const float* row = rotation.table.row(static_cast<uint32_t>(table_row));
    cosines_ = pairs_.template load<DType::kFloat32>(row);
    sines_ = pairs_.template load<DType::kFloat32>(row + kRopeChannels / 2);
  }

  __device__ __forceinline__ bool rotates() const { return rotates_; }

  __device__ __forceinline__ void rotate(int pair, float& first, float& second) const {
    const float cosine = __uint_as_float(cosines_.words[pair]);
    const float sine = __uint_as_float(sines_.words[pair]);
    const float x = first;
    first = __fmaf_rn(x, cosine, -__fmul_rn(second, sine));
    second = __fmaf_rn(second, cosine, __fmul_rn(x, sine));
  }

 private:
  Runs<kRun, kRuns, /*kAligned=*/true> pairs_;
  StoredChunk<DType::kFloat32, kRun * kRuns> cosines_;
  StoredChunk<DType::kFloat32, kRun * kRuns> sines_;
  bool rotates_ = false;
};

// The sum over neighbouring lanes, with the same bits in all of them.
template <int kLanes>
__device__ __forceinline__ float sum_of_lanes(float own) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    own = __fadd_rn(own, __shfl_xor_sync(kAllLanes, own, distance));
  return own;
}

// One lane's part of the bf16 index keys or queries of a token: a run from each quarter of their 128 channels.
template <int kLanes>
class IndexLane {
 public:
  static constexpr int kWidth = 2 * kRopeChannels;
  static constexpr int kParts = 4;
  static constexpr int kChannels = kWidth / kLanes;
  static constexpr int kRun = kChannels / kParts;
  using Stored = StoredChunk<DType::kBFloat16, kChannels>;

  static bool suits(DType dtype, int32_t width, const RotationView& rotation) {
    return dtype == DType::kBFloat16 && width == kWidth && is_usual(rotation);
  }

  __device__ __forceinline__ IndexLane(const RotationView& rotation, uint32_t lane)
      : runs_{lane * kRun, kWidth / kParts},
        angles_(lane * (rotation.interleaved ? kRun / 2 : kRun), rotation.interleaved ? kRopeChannels / 4 : kRun / 2) {}

  __device__ __forceinline__ Stored load(const std::byte* row) const {
    return runs_.template load<DType::kBFloat16>(row);
  }
  __device__ __forceinline__ void store(void* row, const E4m3Chunk<kChannels>& bytes) const { runs_.store(row, bytes); }
  __device__ __forceinline__ void load_angles(const RotationView& rotation, int32_t table_row) {
    angles_.load(rotation, table_row);
  }

  __device__ __forceinline__ void rotate(const RotationView& rotation, Chunk<kChannels>& chunk) const {
    if (!angles_.rotates()) return;
    if (rotation.channels.begin == 0) return rotate_half(rotation.interleaved, chunk.values);
    rotate_half(rotation.interleaved, chunk.values + kChannels / 2);
  }

 private:
  __device__ __forceinline__ void rotate_half(bool interleaved, float* values) const {
    if (interleaved) {
#pragma unroll
      for (int pair = 0; pair < kRun; ++pair) angles_.rotate(pair, values[2 * pair], values[2 * pair + 1]);
    } else {
#pragma unroll
      for (int pair = 0; pair < kRun; ++pair) angles_.rotate(pair, values[pair], values[kRun + pair]);
    }
    // Or nvcc 13.0 merges the two calls, and indexes the values in local memory.
#pragma unroll
    for (int index = 0; index < kChannels / 2; ++index) asm volatile("" : "+f"(values[index]));
  }

  Runs<kRun, kParts, /*kAligned=*/true> runs_;
  PairAngles<kRun / 2, 2> angles_;
};

}  // namespace sparsemla::gpu::cache
