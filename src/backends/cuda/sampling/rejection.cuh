// Rejection sampling: tests a row's children in order, and draws from the residual if it refuses all. All threads of
// the cluster take part, and all get the same result.
#pragma once

#include <cstdint>

#include "backends/cuda/sampling/adjusted_storage.cuh"
#include "backends/cuda/sampling/choose.cuh"

namespace sparsemla::gpu::sampling {

// The residual is walked in the order of the tokens. One histogram finds a run of this many, and another the token.
inline constexpr int kRunBits = 9;
inline constexpr uint32_t kRunSize = 1 << kRunBits;
static_assert(kMaxAdjustedVocabulary + kTileSize <= kBins * kRunSize && kRunSize <= kBins && kRunSize <= kListCapacity);

__device__ __forceinline__ float q_at(uint32_t position) {
  return as_probability(adjusted_storage().rejection.q[position - storage().slice.first_position]);
}

__device__ __forceinline__ Mass residual_of(float value, float q) {
  const auto mass = static_cast<float>(softmax().mass(value));
  return __float2ull_rz(fmaxf(__fmaf_rn(-adjusted_storage().rejection.taken, q, mass), 0.0F));
}

__device__ __forceinline__ Mass residual_at(SortKey sort_key) {
  return residual_of(value_at(sort_key), q_at(position_at(sort_key)));
}

// For one thread: turns to the row's next child, which is the request's end if there is none.
__device__ __forceinline__ void turn_to_next_child(const SampleProblem& problem) {
  const RowPlace& place = adjusted_storage().place;
  Rejection& rejection = adjusted_storage().rejection;
  rejection.child = problem.drafts.next_child(storage().row, rejection.child, place);
  const int32_t token = rejection.child < place.end_row ? problem.drafts.tokens[rejection.child] : kNoToken;
  rejection.position = problem.is_token(token) ? token + storage().slice.first_position : kLastPosition;
  rejection.draft = UINT64_MAX;
  ++rejection.stream;
}

// Fills the root histogram with the residual of each run, and notes the draft's sort key if the filters keep it.
template <class T>
__device__ __forceinline__ void bin_residual_by_run() {
  Histogram& histogram = storage().root;
  Rejection& rejection = adjusted_storage().rejection;
  histogram.clear();
  __syncthreads();
  const auto note_draft = [&](SortKey sort_key) {
    if (position_at(sort_key) == rejection.position) rejection.draft = sort_key;
  };
  const auto add_member = [&](SortKey sort_key) {
    note_draft(sort_key);
    histogram.add(position_at(sort_key) >> kRunBits, residual_at(sort_key));
  };
  scan_slice<T, 1>(kept_window(), add_member, [&](const Tile<T>& tile) {
    const uint32_t members = tile.members();
    if (rejection.position - tile.start < kTileSize) tile.for_each_sort_key(members, note_draft);
    const uint32_t with_q = rejection.taken != 0.0F ? members : 0;
    const uint32_t start = tile.start + PackedTile<T>::lane_offset();
    constexpr int kAtOnce = kLaneValues / 2;  // As the registers allow.
    Mass sum = 0;
#pragma unroll
    for (int first = 0; first < kLaneValues; first += kAtOnce) {
      float q[kAtOnce];
#pragma unroll
      for (int i = first; i < first + kAtOnce; ++i) {
        q[i - first] = (with_q >> i & 1) != 0 ? q_at(start + PackedTile<T>::offset(i)) : 0.0F;
      }
#pragma unroll
      for (int i = first; i < first + kAtOnce; ++i) {
        sum += (members >> i & 1) != 0 ? residual_of(tile.values[i], q[i - first]) : 0;
      }
    }
    sum = warp_sum(sum);
    if (lane_index() == 0) histogram.add(tile.start >> kRunBits, sum);
  });
  histogram.finalize(Cluster::current());
}

// Fills the root histogram with the residual of each token of a run, and the list with their sort keys.
template <class T>
__device__ __forceinline__ void bin_residual_in_run(uint32_t run) {
  Storage& shared = storage();
  shared.root.clear();
  __syncthreads();
  const auto add_member = [&](SortKey sort_key) {
    if (position_at(sort_key) >> kRunBits != run) return;
    shared.list[position_at(sort_key) % kRunSize] = sort_key;
    shared.root.add(position_at(sort_key) % kRunSize, residual_at(sort_key));
  };
  scan_slice<T, 1>(kept_window(), add_member, [&](const Tile<T>& tile) {
    if (tile.start >> kRunBits == run) tile.for_each_sort_key(tile.members(), add_member);
  });
  shared.root.finalize(Cluster::current());
}

// Reads a variable of the CTA that has a position, and then lets the cluster go on to overwrite what it has read.
__device__ __forceinline__ SortKey read_from_owner(uint32_t position, SortKey* variable) {
  const Cluster cluster = Cluster::current();
  const SortKey sort_key = *cluster.shared_of(min(owner_of(position), cluster.size - 1), variable);
  cluster.sync_shared();
  return sort_key;
}

// Call it after a barrier. Returns the token, which is the one in AdjustedStorage if the row has no children.
template <class T>
__device__ __noinline__ SortKey sample_by_rejection(const SampleProblem& problem) {
  Storage& shared = storage();
  AdjustedStorage& adjusted = adjusted_storage();
  const RowPlace& place = adjusted.place;
  Rejection& rejection = adjusted.rejection;
  if (threadIdx.x == 0) {
    rejection = {.q = problem.drafts.probs.row(shared.row), .child = shared.row, .stream = kFirstChildStream - 1};
    turn_to_next_child(problem);
  }
  __syncthreads();
  if (rejection.child == place.end_row || shared.filters.top_k == 1) return adjusted.token;

#pragma unroll 1
  for (;;) {
    bin_residual_by_run<T>();
    if (rejection.child == place.end_row) break;
    const auto total = static_cast<float>(shared.root.total());
    const SortKey draft = read_from_owner(rejection.position, &rejection.draft);
    if (draft != UINT64_MAX) {
      const float uniform = static_cast<float>(problem.draw(place.request, place.depth, rejection.stream)) * 0x1p-31F;
      if (uniform * total * q_at(position_at(draft)) < static_cast<float>(residual_at(draft))) return draft;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      if (rejection.position != kLastPosition) rejection.taken += total;
      turn_to_next_child(problem);
    }
  }

  const Cluster cluster = Cluster::current();
  const Mass total = shared.root.total();
  if (total == 0) {  // The two distributions agree to within rounding.
    cluster.sync_shared();
    return adjusted.token;
  }
  const Mass target = fraction_of(total, Fraction{problem.draw(place.request, place.depth, kResidualStream)} << 33);
  const ThresholdBin run = shared.root.find_threshold(cluster, target);
  cluster.sync_shared();
  bin_residual_in_run<T>(run.bin);
  const uint32_t offset = shared.root.find_threshold(cluster, target - run.before).bin % kRunSize;
  return read_from_owner(run.bin * kRunSize + offset, &shared.list[offset]);
}

}  // namespace sparsemla::gpu::sampling
