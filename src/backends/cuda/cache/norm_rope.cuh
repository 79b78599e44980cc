// The norm and the rotation of a row that is spread over neighbouring lanes, in runs of 8 channels.
// All 32 lanes must call `normalize` and `rotate`, whether or not they have a row.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/chunks.cuh"
#include "backends/cuda/primitives/warp.cuh"
#include "backends/problems/norm_rope.h"
#include "formats/head_shape.h"

namespace sparsemla::gpu::cache {

inline constexpr int kRunChannels = kChannelStep;

inline constexpr int kMinRowLanes = 4;

using Run = Chunk<kRunChannels>;

template <DType kType>
using StoredRun = StoredChunk<kType, kRunChannels>;

// The runs of a row that one lane holds.
template <int kRuns>
struct LaneRuns {
  int32_t channels[kRuns];  // The first of each. It is at least the row's width for a run that does not exist.
  int lanes;                // Of the row; a power of two from kMinRowLanes on.
  int32_t rotated_channel;  // The first of the run that the rotation lies in.
  // A bit for that run, the same in all lanes. Given its number, nvcc 13.0 would index the runs in local memory.
  uint32_t rotated_bit;

  // Neighbouring lanes take neighbouring runs. The rotation must lie within one run of all lanes together.
  __device__ __forceinline__ static LaneRuns in_order(int lanes, int lane, const RotationView& rotation) {
    const int32_t span = lanes * kRunChannels;
    const int32_t first = kRuns == 1 ? 0 : rotation.channels.begin & -span;
    LaneRuns own{.channels = {},
                 .lanes = lanes,
                 .rotated_channel = first + lane * kRunChannels,
                 .rotated_bit = kRuns == 1 ? 1U : 1U << (first >> (31 - __clz(span)))};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) own.channels[run] = run * span + lane * kRunChannels;
    return own;
  }

  // Likewise, but from the rotation's first channel on and around the row's end, so that it lies in the first run.
  __device__ __forceinline__ static LaneRuns from_rotation(int lanes, int lane, const RotationView& rotation,
                                                           int32_t width) {
    LaneRuns own{.channels = {}, .lanes = lanes, .rotated_channel = 0, .rotated_bit = 1};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int32_t offset = (run * lanes + lane) * kRunChannels;
      const int32_t channel = rotation.channels.begin + offset;
      own.channels[run] = offset >= width ? width : (channel >= width ? channel - width : channel);
    }
    own.rotated_channel = own.channels[0];
    return own;
  }
};

// A norm's gains and biases as f32, in shared memory. Each half of a run has a plane, which avoids bank conflicts.
template <int kMaxWidth>
class NormTable {
 public:
  // By kThreads threads, which must then synchronise.
  template <int kThreads>
  __device__ __forceinline__ void fill(const NormView& norm, int thread) {
    if (!norm.given()) return;
    const int runs = norm.channels.size() / kRunChannels;
#pragma unroll 1
    for (int item = thread; item < (norm.bias.data != nullptr ? 2 * runs : runs); item += kThreads) {
      const bool is_bias = item >= runs;
      const int run = is_bias ? item - runs : item;
      const std::byte* data = is_bias ? norm.bias.data : norm.weight.data;
      Run values = data != nullptr ? load(data, is_bias ? norm.bias.dtype : norm.weight.dtype, run) : Run{};
      if (!is_bias && (norm.unit_offset || data == nullptr)) {
#pragma unroll
        for (float& value : values.values) value += 1.0F;
      }
      const float* each = values.values;
      planes_[is_bias ? 1 : 0][0][run] = {each[0], each[1], each[2], each[3]};
      planes_[is_bias ? 1 : 0][1][run] = {each[4], each[5], each[6], each[7]};
    }
  }

  // `run` counts from the norm's first channel.
  __device__ __forceinline__ Run gains(uint32_t run) const { return read(0, run); }
  __device__ __forceinline__ Run biases(uint32_t run) const { return read(1, run); }

 private:
  __device__ __forceinline__ static Run load(const std::byte* data, DType dtype, int run) {
    const uint32_t channel = run * kRunChannels;
    if (dtype == DType::kBFloat16) return StoredRun<DType::kBFloat16>::load<true>(data, channel).unpack();
    if (dtype == DType::kFloat16) return StoredRun<DType::kFloat16>::load<true>(data, channel).unpack();
    return StoredRun<DType::kFloat32>::load<true>(data, channel).unpack();
  }

  __device__ __forceinline__ Run read(int which, uint32_t run) const {
    const float4 low = planes_[which][0][run];
    const float4 high = planes_[which][1][run];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }

  float4 planes_[2][2][kMaxWidth / kRunChannels];
};

// The sum of `term(sum, value)` over the norm's channels, with the same bits in all of the row's lanes.
template <int kRuns, class Term>
__device__ __forceinline__ float row_sum(const NormView& norm, const LaneRuns<kRuns>& own, const Run (&runs)[kRuns],
                                         const Term& term) {
  float total = 0.0F;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    float sum = 0.0F;
#pragma unroll
    for (const float value : runs[run].values) sum = term(sum, value);
    if (norm.channels.contains(own.channels[run])) total = __fadd_rn(total, sum);
  }
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < kMinRowLanes || distance < own.lanes)
      total = __fadd_rn(total, __shfl_xor_sync(kAllLanes, total, distance));
  }
  return total;
}

// RMSNorm of the 512 latent channels, without a bias.
inline bool is_latent_rms(const NormView& norm) {
  return norm.channels.begin == 0 && norm.channels.end == kMlaHead.value_width && !norm.centered &&
         norm.bias.data == nullptr;
}

inline float norm_share(const NormView& norm) { return 1.0F / static_cast<float>(max_of(norm.channels.size(), 1)); }

// `share` is norm_share(norm). Every rounding is spelt out, so that all instantiations round alike.
template <int kRuns, class Table>
__device__ __forceinline__ void normalize(const NormView& norm, float share, const Table& table,
                                          const LaneRuns<kRuns>& own, Run (&runs)[kRuns]) {
  if (norm.centered) {
    const auto add = [](float sum, float value) { return __fadd_rn(sum, value); };
    const float mean = __fmul_rn(row_sum(norm, own, runs, add), share);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (!norm.channels.contains(own.channels[run])) continue;
#pragma unroll
      for (float& value : runs[run].values) value = __fsub_rn(value, mean);
    }
  }
  const auto add_square = [](float sum, float value) { return __fmaf_rn(value, value, sum); };
  const float factor = rsqrtf(__fmaf_rn(row_sum(norm, own, runs, add_square), share, norm.eps));
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (!norm.channels.contains(own.channels[run])) continue;
    const uint32_t index = static_cast<uint32_t>(own.channels[run] - norm.channels.begin) / kRunChannels;
    float* values = runs[run].values;
    const Run gains = table.gains(index);
#pragma unroll
    for (int at = 0; at < kRunChannels; ++at) values[at] = __fmul_rn(__fmul_rn(values[at], factor), gains.values[at]);
    if (norm.bias.data == nullptr) continue;
    const Run biases = table.biases(index);
#pragma unroll
    for (int at = 0; at < kRunChannels; ++at) values[at] = __fadd_rn(values[at], biases.values[at]);
  }
}

// The cosines and sines of one run of a token, for all of its heads.
class Angles {
 public:
  // Does not wait for memory. `table_row` is RotationView's.
  __device__ __forceinline__ void load(const RotationView& rotation, int32_t table_row, int32_t channel) {
    const int32_t pairs = (rotation.channels.end - rotation.channels.begin) >> 1;
    const int32_t offset = channel - rotation.channels.begin;
    const bool upper = offset >= pairs;
    const bool in_table = table_row < rotation.table_rows;
    const bool rotates = table_row >= 0 && rotation.channels.contains(channel);
    partner_ = lane_index() + ((upper ? -pairs : pairs) >> 3);
    sign_ = !in_table ? kNaN : ((upper || rotation.interleaved) != rotation.inverse ? 1.0F : -1.0F);
    if (!rotates) sign_ = 0.0F;
    if (!rotates || !in_table) return;
    const float* row = rotation.table.row(table_row);
    const int32_t pair = rotation.interleaved ? offset >> 1 : (upper ? offset - pairs : offset);
    const auto* cosines = reinterpret_cast<const float4*>(row + pair);
    const auto* sines = reinterpret_cast<const float4*>(row + pairs + pair);
    cosines_[0] = cosines[0];
    sines_[0] = sines[0];
    if (rotation.interleaved) return;
    cosines_[1] = cosines[1];
    sines_[1] = sines[1];
  }

  __device__ __forceinline__ void rotate(const RotationView& rotation, Run& run) const {
    float* values = run.values;
    if (rotation.interleaved) {
      if (sign_ == 0.0F) return;
#pragma unroll
      for (int pair = 0; pair < kRunChannels / 2; ++pair) {
        const float x = values[2 * pair];
        const float y = values[2 * pair + 1];
        values[2 * pair] = __fmaf_rn(x, cosine(pair), -__fmul_rn(y, sine(pair)));
        values[2 * pair + 1] = __fmaf_rn(y, cosine(pair), __fmul_rn(x, sine(pair)));
      }
      return;
    }
#pragma unroll
    for (int at = 0; at < kRunChannels; ++at) {
      const float other = __shfl_sync(kAllLanes, values[at], partner_);
      if (sign_ != 0.0F) values[at] = __fmaf_rn(values[at], cosine(at), __fmul_rn(other, sine(at)));
    }
  }

 private:
  static_assert(kRunChannels == 8);

  __device__ __forceinline__ static float at(const float4 (&halves)[2], int index) {
    const float4& half = halves[index / 4];
    return index % 4 == 0 ? half.x : (index % 4 == 1 ? half.y : (index % 4 == 2 ? half.z : half.w));
  }
  __device__ __forceinline__ float cosine(int index) const { return at(cosines_, index); }
  __device__ __forceinline__ float sine(int index) const { return __fmul_rn(at(sines_, index), sign_); }

  float4 cosines_[2] = {};  // An interleaved run has four pairs, and needs only the first of each.
  float4 sines_[2] = {};
  float sign_ = 0.0F;  // Of the sines. It is 0 if the run is not rotated, and NaN for a position past the table.
  int partner_ = 0;    // The lane with the other half of each pair.
};

// All that a worker needs to apply the norm and the rotation.
template <int kMaxWidth>
struct Preparation {
  const NormRopeView& view;
  float norm_share;
  const NormTable<kMaxWidth>& table;
  const Angles& angles;

  template <DType kType, int kRuns>
  __device__ __forceinline__ void apply(const LaneRuns<kRuns>& own, const StoredRun<kType> (&stored)[kRuns],
                                        Run (&runs)[kRuns]) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      runs[run] = stored[run].unpack();
#pragma unroll
      for (float& value : runs[run].values)
        asm volatile("" : "+f"(value));  // Or nvcc 13.0 unpacks again in each branch.
    }
    if (view.norm.given()) normalize(view.norm, norm_share, table, own, runs);
    if (!view.rotation.given()) return;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if ((own.rotated_bit >> run & 1) != 0) angles.rotate(view.rotation, runs[run]);
    }
  }
};

}  // namespace sparsemla::gpu::cache
