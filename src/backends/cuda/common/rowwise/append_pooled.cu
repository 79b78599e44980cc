// Each share (pool_shares.h) is one row of threads. It writes its pool if that is complete, and its new tokens to the
// tail.
//
// Only a request's first pool reads the tail. The ring entries that it reads are rewritten by its own threads, after
// they have read them, and every other entry by the token that belongs there. So no two threads race for any byte.
#include <cfloat>
#include <numbers>

#include "backends/cuda/common/rowwise/kernels.h"
#include "backends/cuda/common/rowwise/pool_shares.h"
#include "backends/cuda/common/rowwise/quantize.cuh"
#include "backends/cuda/common/rowwise/row_threads.cuh"

namespace sparsemla::gpu::rowwise {
namespace {

// The members of a pool whose loads are in flight together.
constexpr int kRound = 4;
constexpr int kLoadBytes = 16;

template <DType kType>
constexpr int kChannelsOf = kLoadBytes / size_of(kType);

// For an exponent of at most 0. Results that are not negligible beside 1 are within a few ulp.
__device__ __forceinline__ float softmax_weight(float exponent) {
  float weight = 0.0F;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"(exponent * std::numbers::log2e_v<float>));
  return weight;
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
    float reciprocal = 0.0F;  // The total is between 1 and kpool.
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(total_));
    return __fmul_rn(sum_, reciprocal);
  }

 private:
  float largest_ = -FLT_MAX;  // Finite, so that logits of -inf weigh nothing even when they come first.
  float total_ = 0.0F;
  float sum_ = 0.0F;
};

// One thread's channels of one share. kType is that of the keys and the tail. For kUsual, see is_usual.
template <DType kType, bool kUsual>
struct ShareChannels {
  static constexpr int kChannels = kChannelsOf<kType>;
  using Stored = StoredChunk<kType, kChannels>;
  using Biases = StoredChunk<DType::kFloat32, kChannels>;

  struct Rows {
    std::byte* key;
    std::byte* gate;
  };

  struct Member {
    Stored key;
    Stored gate;
  };

  // The members from `done` on. Past the last one, it is repeated.
  struct Round {
    int32_t done;
    Member members[kRound];
  };

  const AppendPooledProblem& problem;
  Divisor ring;
  PoolShare share;
  int32_t channel;

  __device__ __forceinline__ Rows tail_rows(int32_t position) const {
    const auto slot = static_cast<uint32_t>(share.request.tail_slot);
    std::byte* key = problem.tail.row(slot, kKeyPlane, static_cast<uint32_t>(ring.remainder(position)));
    return {key, key + problem.tail.strides[1]};
  }

  __device__ __forceinline__ Rows new_rows(int32_t position) const {
    const Request& request = share.request.request;
    const auto row = static_cast<uint32_t>(request.first_row + (position - request.cached));
    return {problem.keys.row(row), problem.gates.row(row)};
  }

  __device__ __forceinline__ Member load_member(int32_t position) const {
    const bool is_new = position >= share.request.fresh.begin;
    const Rows rows = is_new ? new_rows(position) : tail_rows(position);
    if constexpr (kUsual) return load_aligned(rows);
    const Stored key = Stored::load(rows.key, channel);
    if (!is_new || problem.gates.dtype == kType) return {key, Stored::load(rows.gate, channel)};
    Chunk<kChannels> gate;
#pragma unroll
    for (int index = 0; index < kChannels; ++index) {
      gate.values[index] = load_float(rows.gate, problem.gates.dtype, channel + index);
    }
    return {key, Stored::pack(gate)};
  }

  __device__ __forceinline__ Member load_aligned(const Rows& rows) const {
    return {Stored::template load</*kAligned=*/true>(rows.key, channel),
            Stored::template load</*kAligned=*/true>(rows.gate, channel)};
  }

  __device__ __forceinline__ Round load_round(int32_t done) const {
    Round round{done};
    if (kUsual && share.members == kRound && share.first >= share.request.fresh.begin) {
      Rows rows = new_rows(share.first);
#pragma unroll
      for (Member& member : round.members) {
        member = load_aligned(rows);
        rows = {rows.key + problem.keys.strides[0], rows.gate + problem.gates.strides[0]};
      }
    } else {
#pragma unroll
      for (int next = 0; next < kRound; ++next) {
        round.members[next] = load_member(share.first + min(done + next, share.members - 1));
      }
    }
    return round;
  }

  __device__ __forceinline__ void remember(const Member& member, int32_t position) const {
    const Rows rows = tail_rows(position);
    member.key.template store<kUsual>(rows.key, channel);
    member.gate.template store<kUsual>(rows.gate, channel);
  }

  // Stores each token that is the last for its ring entry, unless the request's first pool reads that entry.
  __device__ __forceinline__ void remember_unless_needed(const Round& round) const {
    const Range fresh = share.request.fresh;
    const int32_t oldest_kept = fresh.end - problem.ring;
    if (share.first + share.members <= oldest_kept) return;
    const int32_t carried = fresh.begin % (kUsual ? kRound : problem.kpool);
#pragma unroll
    for (int next = 0; next < kRound; ++next) {
      if (round.done + next >= share.members) break;
      const int32_t position = share.first + round.done + next;
      const bool needed = ring.remainder(position - (fresh.begin - carried)) < carried;
      if (position >= oldest_kept && !needed) remember(round.members[next], position);
    }
  }

  // The stores that remember_unless_needed leaves out. Only the first pool has earlier members.
  __device__ __forceinline__ void replace_carried() const {
    const Range fresh = share.request.fresh;
    for (int32_t old = share.first; old < min(fresh.begin, fresh.end - problem.ring); ++old) {
      const int32_t position = old + ring.quotient(fresh.end - 1 - old) * problem.ring;
      remember(load_member(position), position);
    }
  }

  template <bool kFirst>
  __device__ __forceinline__ void add(const Round& round, RunningMean (&means)[kChannels]) const {
    float logits[kChannels][kRound];
    float keys[kChannels][kRound];
#pragma unroll
    for (int next = 0; next < kRound; ++next) {
      const bool exists = kUsual || round.done + next < problem.kpool;
      const float* ape = problem.ape.row(exists ? round.done + next : 0);
      const Chunk<kChannels> bias = Biases::template load<kUsual>(ape, channel).unpack();
      const Chunk<kChannels> key = round.members[next].key.unpack();
      const Chunk<kChannels> gate = round.members[next].gate.unpack();
#pragma unroll
      for (int index = 0; index < kChannels; ++index) {
        logits[index][next] = exists ? gate.values[index] + bias.values[index] : -kInfinity;
        keys[index][next] = exists ? key.values[index] : 0.0F;
      }
    }
#pragma unroll
    for (int index = 0; index < kChannels; ++index) means[index].template add<kFirst>(logits[index], keys[index]);
  }

  // Does the share's part for the tail, and returns where a complete pool belongs.
  __device__ __forceinline__ Entry run(Chunk<kChannels>& pooled) const {
    const bool complete = share.members == problem.kpool;
    const Round first = load_round(0);
    const Entry entry = complete ? problem.cache.logical_entry(share.request.request.index, share.pool) : Entry{};
    RunningMean means[kChannels];
    remember_unless_needed(first);
    if (complete) add<true>(first, means);
    if constexpr (!kUsual) {
      for (int32_t done = kRound; done < share.members; done += kRound) {
        const Round round = load_round(done);
        remember_unless_needed(round);
        if (complete) add<false>(round, means);
      }
    }
#pragma unroll
    for (int index = 0; index < kChannels; ++index) pooled.values[index] = means[index].mean();
    replace_carried();
    return entry;
  }
};

// Left to choose how many blocks fit, ptxas spills registers to fit one more.
template <DType kType, bool kUsual>
__global__ void __launch_bounds__(RowThreads::kBlockThreads, /*minBlocksPerMultiprocessor=*/kUsual ? 6 : 3)
    append_pooled_kernel(const __grid_constant__ AppendPooledProblem problem, PoolShares shares, Divisor ring,
                         RowThreads threads) {
  constexpr int kChannels = kChannelsOf<kType>;
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const ShareChannels<kType, kUsual> own{problem, ring, shares.at(problem, threads.row()),
                                         threads.member() * kChannels};
  Chunk<kChannels> pooled{};
  const Entry entry = own.share.members > 0 ? own.run(pooled) : Entry{};
  if (!__any_sync(kAllLanes, entry.valid())) return;
  pooled = rounded_to<kType>(pooled);
  if (problem.hadamard) pooled = rotated<kType>(pooled, problem.cache.layout.width());
  store_index_key(problem.cache, entry, own.channel, pooled, problem.scale_rule);
}

// Pools of one round, gates of the keys' type, and aligned rows.
bool is_usual(const AppendPooledProblem& problem) {
  uint64_t addresses = reinterpret_cast<uintptr_t>(problem.ape.data) | problem.ape.stride * sizeof(float);
  for (const AnyRows* rows : {&problem.keys, &problem.gates, &problem.tail}) {
    addresses |= reinterpret_cast<uintptr_t>(rows->data) | rows->strides[0] | rows->strides[1] | rows->strides[2];
  }
  return problem.kpool == kRound && problem.gates.dtype == problem.keys.dtype && addresses % kLoadBytes == 0;
}

}  // namespace

Status append_pooled(const AppendPooledProblem& problem, const Launch& launch) {
  const PoolShares shares(problem);
  const Divisor ring(problem.ring);
  return with_float_type(problem.keys.dtype, [&](auto type) {
    const RowThreads threads(problem.cache.layout.width() / kChannelsOf<type()>);
    const Grid grid = threads.grid(shares.count());
    if (is_usual(problem))
      return launch_kernel<append_pooled_kernel<type(), true>>(launch, grid, problem, shares, ring, threads);
    return launch_kernel<append_pooled_kernel<type(), false>>(launch, grid, problem, shares, ring, threads);
  });
}

}  // namespace sparsemla::gpu::rowwise
