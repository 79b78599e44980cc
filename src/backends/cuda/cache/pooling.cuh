// What append_pooled's kernels share: where a pool's members are read and saved, and their softmax-weighted mean.
//
// Only a request's first pool reads the tail, or with overlap its first two. The ring entries that they read are
// rewritten by the threads that read them, and every other entry by the token that belongs there. So no two threads
// race for any byte.
#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <numbers>

#include "backends/cuda/cache/addressing.cuh"
#include "backends/cuda/cache/pool_tasks.h"
#include "backends/cuda/cache/row_writers.cuh"
#include "backends/cuda/ptx/math.cuh"

namespace sparsemla::gpu::cache {

struct alignas(16) TokenRows {
  std::byte* key;
  std::byte* gate;
};

struct TaskRows {
  const AppendPooledProblem& problem;
  const Divisor& ring;
  PoolTask task;

  __device__ __forceinline__ bool complete() const { return task.members == problem.kpool; }
  __device__ __forceinline__ bool is_new(int32_t position) const { return position >= task.request.fresh.begin; }

  // Past the last member, it is repeated.
  __device__ __forceinline__ int32_t position_of(int32_t member) const {
    return task.first + min(member, task.members - 1);
  }

  __device__ __forceinline__ TokenRows in_tail(int32_t position) const {
    const auto slot = static_cast<uint32_t>(task.request.tail_slot);
    std::byte* key = problem.tail.row(slot, kKeyPlane, static_cast<uint32_t>(ring.remainder(position)));
    return {key, key + problem.tail.strides[1]};
  }

  __device__ __forceinline__ TokenRows in_arguments(int32_t position) const {
    const Request& request = task.request.request;
    const auto row = static_cast<uint32_t>(request.first_row + (position - request.cached));
    return {problem.keys.row(row), problem.gates.row(row)};
  }

  __device__ __forceinline__ TokenRows source(int32_t position) const {
    return is_new(position) ? in_arguments(position) : in_tail(position);
  }

  __device__ __forceinline__ EntryLookup lookup() const {
    return complete() ? EntryLookup(problem.cache, task.request.request.index, task.pool) : EntryLookup();
  }

  __device__ __forceinline__ int32_t oldest_kept() const { return task.request.fresh.end - problem.ring; }
  __device__ __forceinline__ bool reaches_tail() const { return task.first + task.members > oldest_kept(); }

  // Whether a new token is the last for its ring entry, and no pool reads that entry. The tail is read from `lookback`
  // tokens before the request's first pool on.
  __device__ __forceinline__ bool is_saved_to_tail(int32_t member, int32_t kpool, int32_t lookback = 0) const {
    if (member >= task.members) return false;
    const int32_t position = task.first + member;
    const int32_t begin = task.request.fresh.begin;
    const int32_t carried = lookback == 0 ? begin % kpool : min(begin % kpool + lookback, begin);
    return position >= oldest_kept() && ring.remainder(position - (begin - carried)) >= carried;
  }

  // How many of the members that it reads from the tail give way to new tokens. Only a first pool has any.
  __device__ __forceinline__ int32_t replaced() const {
    return max(min(task.request.fresh.begin, oldest_kept()), task.first) - task.first;
  }

  // The position of the token that takes such a member's ring entry.
  __device__ __forceinline__ int32_t replacement(int32_t member) const {
    const int32_t old = task.first + member;
    return old + ring.quotient(task.request.fresh.end - 1 - old) * problem.ring;
  }
};

// A pool's members are loaded in rounds of this many, whose loads are in flight together.
constexpr int kRoundMembers = 4;
constexpr int kLoadBytes = 16;

template <DType kType>
constexpr int kChannelsOf = kLoadBytes / size_of(kType);

// Whether the keys, the gates, `ape` and the tail may all be moved 16 bytes at a time.
inline bool tokens_aligned(const AppendPooledProblem& problem) {
  const bool ape_aligned =
      (reinterpret_cast<uintptr_t>(problem.ape.data) | problem.ape.stride * sizeof(float)) % kLoadBytes == 0;
  return ape_aligned && rows_aligned(problem.keys) && rows_aligned(problem.gates) && rows_aligned(problem.tail);
}

// For an exponent of at most 0. Results that are not negligible beside 1 are within a few ulp.
__device__ __forceinline__ float softmax_weight(float exponent) {
  return ptx::exp2_approx(exponent * std::numbers::log2e_v<float>);
}

// A softmax-weighted mean, whose sums are relative to the largest logit so far. Every rounding is spelt out, so that
// all kernels give the same bits.
class RunningMean {
 public:
  template <bool kFirst, int kMembers>
  __device__ __forceinline__ void add(const float (&logits)[kMembers], const float (&values)[kMembers]) {
    const float before = max_logit_;
#pragma unroll
    for (const float logit : logits) max_logit_ = fmaxf(max_logit_, logit);
    if constexpr (!kFirst) {
      const float rescale = softmax_weight(before - max_logit_);
      total_ = __fmul_rn(total_, rescale);
      sum_ = __fmul_rn(sum_, rescale);
    }
#pragma unroll
    for (int member = 0; member < kMembers; ++member) {
      const float weight = softmax_weight(logits[member] - max_logit_);
      total_ = kFirst && member == 0 ? weight : __fadd_rn(total_, weight);
      sum_ = __fmaf_rn(weight, values[member], sum_);
    }
  }

  // For a mean whose logits are all equal.
  __device__ __forceinline__ void add_equally(float value) {
    total_ += 1.0F;
    sum_ = __fadd_rn(sum_, value);
  }

  __device__ __forceinline__ void merge(const RunningMean& other) {
    const float max_logit = fmaxf(max_logit_, other.max_logit_);
    const float own = softmax_weight(max_logit_ - max_logit);
    const float others = softmax_weight(other.max_logit_ - max_logit);
    total_ = __fmaf_rn(total_, own, __fmul_rn(other.total_, others));
    sum_ = __fmaf_rn(sum_, own, __fmul_rn(other.sum_, others));
    max_logit_ = max_logit;
  }

  __device__ __forceinline__ float mean() const {
    return __fmul_rn(sum_, ptx::rcp_approx(total_));  // The total is at least 1.
  }

 private:
  float max_logit_ = -FLT_MAX;  // Finite, so that logits of -inf weigh nothing even when they come first.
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

template <DType kType>
class PoolMeans {
 public:
  static constexpr int kChannels = kChannelsOf<kType>;

  // Adds the first `count` members. `biases_of` gives a member's chunk of `ape`.
  template <bool kFirst, bool kAligned, int kMembers, class BiasesOf>
  __device__ __forceinline__ void add(const Member<kType, kAligned> (&members)[kMembers], int32_t count,
                                      const BiasesOf& biases_of) {
    float logits[kChannels][kMembers];
    float keys[kChannels][kMembers];
#pragma unroll
    for (int next = 0; next < kMembers; ++next) {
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

  __device__ __forceinline__ void add_equally(const StoredChunk<kType, kChannels>& stored) {
    const Chunk<kChannels> key = stored.unpack();
#pragma unroll
    for (int index = 0; index < kChannels; ++index) means_[index].add_equally(key.values[index]);
  }

  __device__ __forceinline__ void merge(const PoolMeans& other) {
#pragma unroll
    for (int index = 0; index < kChannels; ++index) means_[index].merge(other.means_[index]);
  }

  __device__ __forceinline__ StoredChunk<kType, kChannels> pooled() const {
    Chunk<kChannels> chunk;
#pragma unroll
    for (int index = 0; index < kChannels; ++index) chunk.values[index] = means_[index].mean();
    return StoredChunk<kType, kChannels>::pack(chunk);
  }

 private:
  RunningMean means_[kChannels];
};

}  // namespace sparsemla::gpu::cache
