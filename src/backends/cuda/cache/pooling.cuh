// The arithmetic of a pool, for the channels that one thread holds.
#pragma once

#include <cfloat>
#include <numbers>

#include "backends/cuda/cache/row_writers.cuh"
#include "backends/cuda/cache/share_rows.cuh"
#include "backends/cuda/ptx/math.cuh"

namespace sparsemla::gpu::rowwise {

// The members of a pool whose loads are in flight together.
constexpr int kRound = 4;
constexpr int kLoadBytes = 16;

template <DType kType>
constexpr int kChannelsOf = kLoadBytes / size_of(kType);

// For an exponent of at most 0. Results that are not negligible beside 1 are within a few ulp.
__device__ __forceinline__ float softmax_weight(float exponent) {
  return ptx::exp2_approx(exponent * std::numbers::log2e_v<float>);
}

// A softmax-weighted mean, whose sums are relative to the largest logit so far. Every rounding is spelt out, so that
// all kernels give the same bits.
class RunningMean {
 public:
  template <bool kFirst>
  __device__ __forceinline__ void add(const float (&logits)[kRound], const float (&values)[kRound]) {
    const float before = largest_;
#pragma unroll
    for (const float logit : logits) largest_ = fmaxf(largest_, logit);
    if constexpr (!kFirst) {
      const float shrink = softmax_weight(before - largest_);
      total_ = __fmul_rn(total_, shrink);
      sum_ = __fmul_rn(sum_, shrink);
    }
#pragma unroll
    for (int member = 0; member < kRound; ++member) {
      const float weight = softmax_weight(logits[member] - largest_);
      total_ = kFirst && member == 0 ? weight : __fadd_rn(total_, weight);
      sum_ = __fmaf_rn(weight, values[member], sum_);
    }
  }

  __device__ __forceinline__ float mean() const {
    return __fmul_rn(sum_, ptx::rcp_approx(total_));  // The total is between 1 and kpool.
  }

 private:
  float largest_ = -FLT_MAX;  // Finite, so that logits of -inf weigh nothing even when they come first.
  float total_ = 0.0F;
  float sum_ = 0.0F;
};

// A thread's channels of a token's key and gate.
template <DType kType, bool kAligned>
struct Member {
  using Stored = StoredChunk<kType, kChannelsOf<kType>>;

  Stored key;
  Stored gate;

  __device__ __forceinline__ static Member load(const TokenRows& rows, uint32_t channel) {
    return {Stored::template load<kAligned>(in_global(rows.key), channel),
            Stored::template load<kAligned>(in_global(rows.gate), channel)};
  }

  __device__ __forceinline__ void store(const TokenRows& rows, uint32_t channel) const {
    key.template store<kAligned>(in_global(rows.key), channel);
    gate.template store<kAligned>(in_global(rows.gate), channel);
  }
};

template <DType kType, bool kAligned>
class PoolMeans {
 public:
  static constexpr int kChannels = kChannelsOf<kType>;
  using Writer = KeyWriter<kType, Runs<kChannels, 1, kAligned>>;

  // Adds the first `count` members. `biases_of` gives a member's chunk of `ape`.
  template <bool kFirst, class BiasesOf>
  __device__ __forceinline__ void add(const Member<kType, kAligned> (&members)[kRound], int32_t count,
                                      const BiasesOf& biases_of) {
    float logits[kChannels][kRound];
    float keys[kChannels][kRound];
#pragma unroll
    for (int next = 0; next < kRound; ++next) {
      const bool exists = next < count;
      const Chunk<kChannels> bias = biases_of(exists ? next : 0).unpack();
      const Chunk<kChannels> key = members[next].key.unpack();
      const Chunk<kChannels> gate = members[next].gate.unpack();
#pragma unroll
      for (int index = 0; index < kChannels; ++index) {
        logits[index][next] = exists ? gate.values[index] + bias.values[index] : -kInfinity;
        keys[index][next] = exists ? key.values[index] : 0.0F;
      }
    }
#pragma unroll
    for (int index = 0; index < kChannels; ++index) means_[index].template add<kFirst>(logits[index], keys[index]);
  }

  // All 32 lanes must call it.
  __device__ __forceinline__ Writer finish(const WriteRules& rules, uint32_t member) const {
    Chunk<kChannels> pooled;
#pragma unroll
    for (int index = 0; index < kChannels; ++index) pooled.values[index] = means_[index].mean();
    return {rules, StoredChunk<kType, kChannels>::pack(pooled), member};
  }

 private:
  RunningMean means_[kChannels];
};

}  // namespace sparsemla::gpu::rowwise
