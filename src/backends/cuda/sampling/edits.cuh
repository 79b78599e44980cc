// Turns a row's bias, history and mask into the hidden bits and the edits of a CTA's slice.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/sampling/adjusted_storage.cuh"
#include "backends/cuda/sampling/tiles.cuh"

namespace sparsemla::gpu::sampling {

// An edit before its logit is read. It then becomes a sort key in place. Its occurrences follow the whole list.
struct alignas(SortKey) PendingEdit {
  uint32_t offset;      // From the slice's first position.
  uint32_t bias_entry;  // Counted from 1; 0 for none.
};

__device__ __forceinline__ uint32_t slice_start() { return storage().slice.first_tile * kTileSize; }

// Calls visit(position, bias_entry, occurrence) for each entry of the bias, the history and the drafts on the path.
template <class Visit>
__device__ __forceinline__ void for_each_entry(const SampleProblem& problem, const RowPlace& place, Visit visit) {
  constexpr int kInFlight = 4;
  const AdjustmentsView& adjustments = problem.adjustments;
  const History history = adjustments.history_of(place.request);
  const bool penalised = adjustments.penalties_of(place.request).any();
  const int32_t length = penalised ? history.length : 0;
  const int32_t* bias_tokens = adjustments.bias_tokens_of(place.request);
  const auto offer = [&](int32_t token, uint32_t bias_entry, uint32_t occurrence) {
    if (problem.is_token(token)) visit(token + storage().slice.first_position, bias_entry, occurrence);
  };
#pragma unroll 1
  for (int32_t first = threadIdx.x; first < max(length, adjustments.bias_columns); first += kInFlight * kThreads) {
    int32_t biased[kInFlight];
    int32_t seen[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int32_t at = first + i * kThreads;
      biased[i] = at < adjustments.bias_columns ? bias_tokens[at] : kNoToken;
      seen[i] = at < length ? history.tokens[at] : kNoToken;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int32_t at = first + i * kThreads;
      offer(biased[i], at + 1, 0);
      offer(seen[i], 0, at < history.prompt_length ? kInPrompt : 1);
    }
  }
  if (!penalised || threadIdx.x != kThreads - 1) return;
  int32_t row = storage().row;
#pragma unroll 1
  for (int32_t left = place.depth; left > 0 && row >= 0; --left, row = problem.drafts.parent_of(row, place)) {
    offer(problem.drafts.tokens[row], 0, 1);
  }
}

// Hides the positions that have entries, and gives each tile a run of the list. Ends with a barrier.
__device__ __forceinline__ void mark_edits(const SampleProblem& problem, const RowPlace& place) {
  AdjustedStorage& adjusted = adjusted_storage();
  const uint32_t start = slice_start();
  const int tiles = storage().slice.tiles;
  uint32_t before = 0;
  for_each_entry(problem, place, [&](uint32_t position, uint32_t /*bias_entry*/, uint32_t /*occurrence*/) {
    const uint32_t offset = position - start;
    before += position < start ? 1 : 0;
    if (offset < static_cast<uint32_t>(tiles) * kTileSize) atomicOr(&adjusted.hidden()[offset / 32], 1U << offset % 32);
  });
  before = Sum::of_warp(before);
  if (lane_index() == 0) atomicAdd(&adjusted.entries_before, before);
  __syncthreads();
#pragma unroll 1
  for (int tile = threadIdx.x; tile < tiles; tile += kThreads) {
    uint32_t count = 0;
#pragma unroll
    for (int word = 0; word < kTileWords; ++word) count += __popc(adjusted.hidden()[tile * kTileWords + word]);
    if (count != 0) adjusted.first_edits()[tile] = atomicAdd(&adjusted.edit_count, count);
  }
  __syncthreads();
}

// The slices before this one have no more edits than entries, nor than positions. So the CTAs' lists do not overlap in
// the row's part of the workspace. Each list starts at an even edit, which keeps it aligned.
__device__ __forceinline__ SortKey* place_edits(const EditRoom& room, int32_t cluster_index) {
  AdjustedStorage& adjusted = adjusted_storage();
  if (adjusted.edit_count <= static_cast<uint32_t>(room.shared_edits)) return adjusted.shared_edits();
  const uint32_t first = (min(adjusted.entries_before, slice_start()) + 2 * Cluster::current().rank) & ~1U;
  return reinterpret_cast<SortKey*>(room.workspace + cluster_index * room.row_bytes + int64_t{first} * kEditBytes);
}

// After mark_edits: gathers the entries of each edit. Ends with a barrier.
__device__ __forceinline__ void collect_edits(const SampleProblem& problem, const RowPlace& place, SortKey* edits) {
  AdjustedStorage& adjusted = adjusted_storage();
  const uint32_t count = adjusted.edit_count;
  if (count == 0) return;
  auto* pending = reinterpret_cast<PendingEdit*>(edits);
  auto* occurrences = reinterpret_cast<uint32_t*>(edits + count);
  if (threadIdx.x == 0) adjusted.edits = edits;
#pragma unroll 1
  for (uint32_t index = threadIdx.x; index < count; index += kThreads) {
    pending[index] = {};
    occurrences[index] = 0;
  }
  __syncthreads();
  const uint32_t start = slice_start();
  const uint32_t size = storage().slice.tiles * kTileSize;
  for_each_entry(problem, place, [&](uint32_t position, uint32_t bias_entry, uint32_t occurrence) {
    const uint32_t offset = position - start;
    if (offset >= size) return;
    const uint32_t* words = adjusted.hidden() + offset / kTileSize * kTileWords;
    const uint32_t own = offset % kTileSize / 32;
    if ((words[own] >> offset % 32 & 1) == 0) return;  // Another stream has changed the entry.
    uint32_t index = adjusted.first_edits()[offset / kTileSize] + __popc(words[own] & ((1U << offset % 32) - 1));
#pragma unroll
    for (uint32_t word = 0; word < kTileWords - 1; ++word) index += word < own ? __popc(words[word]) : 0;
    atomicMax(&pending[index].offset, offset);
    if (bias_entry != 0) {
      atomicMax(&pending[index].bias_entry, bias_entry);
    } else if (occurrence == kInPrompt) {
      atomicOr(&occurrences[index], kInPrompt);
    } else {
      atomicAdd(&occurrences[index], 1);
    }
  });
  __syncthreads();
}

// Asks for the part of a row's `count` elements from `first` on, `length` long, to be brought to the L2 cache.
template <class T>
__device__ __forceinline__ void prefetch_part(const T* row, int32_t count, int32_t first, int32_t length) {
  constexpr int kLine = 128 / sizeof(T);
#pragma unroll 1
  for (int32_t at = first + threadIdx.x * kLine; at < min(first + length, count); at += kThreads * kLine) {
    ptx::prefetch_l2(row + at);
  }
}

// The start of the history, which is read only once its length has come.
__device__ __forceinline__ void prefetch_history(const SampleProblem& problem, const RowPlace& place) {
  constexpr int32_t kTokens = 2048;
  const AdjustmentsView& adjustments = problem.adjustments;
  if (adjustments.history.data == nullptr) return;
  prefetch_part(adjustments.history.row_of<const int32_t>(place.request), adjustments.history_columns, 0, kTokens);
}

// After collect_edits. A barrier must follow.
__device__ __forceinline__ void hide_disallowed(const uint32_t* allowed, int32_t vocabulary) {
  constexpr int kInFlight = 8;
  const RowSlice& slice = storage().slice;
  uint32_t* hidden = adjusted_storage().hidden();
  const int words = slice.tiles * kTileWords;
  const int first_word = slice.first_tile * kTileWords;
  const uint32_t shift = slice.first_position;
  const auto row_words = static_cast<uint32_t>(ceil_div(vocabulary, 32));
  const auto load = [&](uint32_t word) { return word < row_words ? allowed[word] : 0; };
#pragma unroll 1
  for (int first = threadIdx.x; first < words; first += kInFlight * kThreads) {
    uint32_t own[kInFlight];
    uint32_t previous[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int word = first + i * kThreads;
      own[i] = word < words ? load(first_word + word) : 0;
      previous[i] = word < words && shift != 0 ? load(first_word + word - 1) : 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < words) hidden[first + i * kThreads] |= ~__funnelshift_l(previous[i], own[i], shift);
    }
  }
}

// Reads the edits' logits, turns the edits into sort keys, and adds them to what the first pass finds. One that is no
// candidate gets a sort key that no window has.
template <class Element>
__device__ __forceinline__ void finish_edits(const SampleProblem& problem) {
  Storage& shared = storage();
  AdjustedStorage& adjusted = adjusted_storage();
  const uint32_t count = adjusted.edit_count;
  if (static_cast<uint32_t>(warp_index()) * kWarpSize >= count) return;
  const Penalties penalties = problem.adjustments.penalties_of(adjusted.place.request);
  const float* biases = problem.adjustments.bias_values_of(adjusted.place.request);
  const uint32_t* allowed = problem.adjustments.allowed_of(shared.row);
  const auto* logits = reinterpret_cast<const Element*>(shared.slice.aligned_row) + shared.slice.first_position;
  SortKey* edits = adjusted.edits;
  const auto* occurrences = reinterpret_cast<const uint32_t*>(edits + count);
  KeyBounds bounds;
#pragma unroll 1
  for (uint32_t index = threadIdx.x; index < count; index += kThreads) {
    const auto [offset, bias_entry] = bits_as<PendingEdit>(edits[index]);
    const uint32_t position = slice_start() + offset;
    const auto token = static_cast<int32_t>(position - shared.slice.first_position);
    SortKey sort_key = UINT64_MAX;
    if (problem.is_token(token)) {
      const auto logit = static_cast<float>(logits[token]);
      const float bias = bias_entry != 0 ? biases[bias_entry - 1] : 0.0F;
      const uint32_t word = allowed != nullptr ? allowed[token / 32] : UINT32_MAX;
      const float value = adjusted_logit(logit, bias, occurrences[index], penalties);
      if (value > -kInfinity && (word >> token % 32 & 1) != 0) {
        sort_key = make_sort_key(key_of(value), position);
        bounds.include(sort_key);
        atomicMin(&shared.segment_keys[offset >> (kTileBits + shared.slice.partition.segment_shift)], key_of(value));
      }
    }
    edits[index] = sort_key;
  }
  const uint4 minima = reduce_warp<Minimum>(bounds.minima);
  if (lane_index() == 0) {
    atomicMin(&shared.slice_stats.x, minima.x);
    atomicMin(&shared.slice_stats.y, minima.z);
  }
}

}  // namespace sparsemla::gpu::sampling
