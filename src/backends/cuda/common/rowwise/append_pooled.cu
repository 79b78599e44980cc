// Each new token is one row of threads. It stores itself in the tail and, if it ends a pool, writes that pool.
//
// Only a request's first pool reads the tail. The ring entries that it reads are rewritten by its own threads, after
// they have read them, and every other entry by the token that belongs there. So no two threads race for any byte.
#include "backends/cuda/common/batch_search.cuh"
#include "backends/cuda/common/rowwise/kernels.h"
#include "backends/cuda/common/rowwise/quantize.cuh"
#include "backends/cuda/common/rowwise/row_threads.cuh"

namespace sparsemla::gpu::rowwise {
namespace {

constexpr int kChannels = 4;
using Quad = Chunk<kChannels>;

// A softmax-weighted mean in one pass. The sums are kept relative to the largest logit so far.
struct RunningMean {
  float largest = -kInfinity;
  float total = 0.0F;
  float sum = 0.0F;

  __device__ __forceinline__ void add(float logit, float value) {
    if (logit > largest) {
      const float shrink = expf(largest - logit);
      total *= shrink;
      sum *= shrink;
      largest = logit;
    }
    const float weight = logit == -kInfinity ? 0.0F : expf(logit - largest);
    total += weight;
    sum = fmaf(weight, value, sum);
  }
};

// One thread's channels of one request. kType is that of the keys and the tail.
template <DType kType>
struct PoolChannels {
  using Stored = StoredChunk<kType, kChannels>;

  const AppendPooledProblem& problem;
  PooledRequest request;
  int32_t channel;

  __device__ __forceinline__ Stored load(TailPlane plane, int32_t position) const {
    const TypedRow row = problem.token_row(request, plane, position);
    if (plane == kKeyPlane || row.dtype == kType) return Stored::load(row.data, channel);
    Quad gates;
#pragma unroll
    for (int index = 0; index < kChannels; ++index)
      gates.values[index] = load_float(row.data, row.dtype, channel + index);
    return Stored::pack(gates);
  }

  __device__ __forceinline__ void remember(int32_t position) const {
    const Stored key = load(kKeyPlane, position);
    const Stored gate = load(kGatePlane, position);
    key.store(problem.tail_row(request, kKeyPlane, position), channel);
    gate.store(problem.tail_row(request, kGatePlane, position), channel);
  }

  // The earlier positions that the request's first pool reads from the tail.
  __device__ __forceinline__ Range carried() const {
    return {request.fresh.begin - request.fresh.begin % problem.kpool, request.fresh.begin};
  }

  // Stores a new token if it is the last for its ring entry, unless the first pool still needs that entry.
  __device__ __forceinline__ void remember_unless_needed(int32_t position) const {
    const bool needed = (position - carried().begin) % problem.ring < carried().size();
    if (position >= request.fresh.end - problem.ring && !needed) remember(position);
  }

  // The stores that remember_unless_needed left out.
  __device__ __forceinline__ void replace_carried() const {
    for (int32_t old = carried().begin; old < carried().end; ++old) {
      const int32_t laps = (request.fresh.end - 1 - old) / problem.ring;
      if (laps > 0) remember(old + laps * problem.ring);
    }
  }

  __device__ __forceinline__ Quad pooled(int32_t first) const {
    constexpr int kInFlight = 4;
    RunningMean means[kChannels];
    for (int32_t done = 0; done < problem.kpool; done += kInFlight) {
      Stored keys[kInFlight];
      Stored gates[kInFlight];
      StoredChunk<DType::kFloat32, kChannels> ape[kInFlight];
#pragma unroll
      for (int next = 0; next < kInFlight; ++next) {
        const int32_t member = min(done + next, problem.kpool - 1);
        keys[next] = load(kKeyPlane, first + member);
        gates[next] = load(kGatePlane, first + member);
        ape[next] = StoredChunk<DType::kFloat32, kChannels>::load(problem.ape.row(member), channel);
      }
#pragma unroll
      for (int next = 0; next < kInFlight; ++next) {
        if (done + next < problem.kpool)
          add_member(means, keys[next].unpack(), gates[next].unpack(), ape[next].unpack());
      }
    }
    Quad result;
#pragma unroll
    for (int index = 0; index < kChannels; ++index) result.values[index] = means[index].sum / means[index].total;
    return rounded_to<kType>(result);
  }

  __device__ __forceinline__ static void add_member(RunningMean (&means)[kChannels], const Quad& key, const Quad& gate,
                                                    const Quad& ape) {
#pragma unroll
    for (int index = 0; index < kChannels; ++index) {
      means[index].add(gate.values[index] + ape.values[index], key.values[index]);
    }
  }
};

// Left to choose how many blocks fit, ptxas spills registers to fit one more.
template <DType kType>
__global__ void __launch_bounds__(RowThreads::kBlockThreads, /*minBlocksPerMultiprocessor=*/5)
    append_pooled_kernel(const __grid_constant__ AppendPooledProblem problem, RowThreads threads) {
  const int32_t row = threads.row();
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const Token token = row < problem.rows ? guess_token(problem.batch, row, problem.rows) : Token{};
  const PoolChannels<kType> own{problem, problem.pooled_request(token.request), threads.member() * kChannels};
  const int32_t position = token.position();
  const bool live = own.request.fresh.contains(position);
  const bool ends_pool = live && token.visible() % problem.kpool == 0;

  Entry entry;
  Quad pooled{};
  if (ends_pool) {
    const int32_t first = token.visible() - problem.kpool;
    entry = problem.cache.logical_entry(token.request.index, position / problem.kpool);
    pooled = own.pooled(first);
    if (first < own.request.fresh.begin) own.replace_carried();
  }
  if (live) own.remember_unless_needed(position);

  if (!__any_sync(kAllLanes, ends_pool)) return;
  if (problem.hadamard) pooled = rotated<kType>(pooled, problem.cache.layout.width());
  store_in_cache(problem.cache, entry, own.channel, pooled, problem.scale_rule);
}

}  // namespace

Status append_pooled(const AppendPooledProblem& problem, const Launch& launch) {
  const RowThreads threads(problem.cache.layout.width() / kChannels);
  return with_float_type(problem.keys.dtype, [&](auto type) {
    return launch_kernel<append_pooled_kernel<type()>>(launch, threads.grid(problem.rows), problem, threads);
  });
}

}  // namespace sparsemla::gpu::rowwise
