// The filters and the draw, as stages of a search. All threads of the cluster take part.
#pragma once

#include <cstdint>

#include "backends/cuda/sampling/candidates.cuh"
#include "backends/cuda/sampling/passes.cuh"
#include "backends/cuda/sampling/search.cuh"

namespace sparsemla::gpu::sampling {

__device__ __forceinline__ Window all_candidates() {
  const Storage& shared = storage();
  const uint32_t end = (shared.slice.last_tile_of_row + 1) * kTileSize;
  return {make_sort_key(key_of(shared.stats.best), 0), make_sort_key(key_of(shared.stats.worst), end - 1)};
}

__device__ __forceinline__ Window above_min_p() {
  const RowStats& stats = storage().stats;
  const Filters& filters = storage().filters;
  const float floor = fmaxf(__fmaf_ru(filters.temperature, filters.log_min_p, stats.best), stats.worst);
  return all_candidates().up_to(make_sort_key(key_of(floor), kLastPosition));
}

// What top_k chooses from. Where min_p comes before top_p it may as well come before top_k.
__device__ __forceinline__ Window top_k_candidates() {
  return storage().filters.rule == SampleRule::kMinPFirst ? above_min_p() : all_candidates();
}

__device__ __forceinline__ MassFunction softmax() {
  return storage().filters.softmax.relative_to(storage().stats.best);
}

// top_p * Z, given the mass of what top_k has kept.
__device__ __forceinline__ Mass nucleus_mass(Mass kept) {
  const Filters& filters = storage().filters;
  return fraction_of(filters.sums_whole_row() ? storage().row_mass : kept, filters.top_p);
}

// Each cut comes no later than the one before.
template <class T>
__device__ __forceinline__ void note_cut(SortKey last_kept) {
  if constexpr (kIsAdjusted<T>) {
    if (threadIdx.x == 0) adjusted_storage().kept_end = last_kept;
  }
}

// Applies top-k, top-p, min-p and the draw to a list that is short enough to sort. Only the first warp gets the result.
template <class T>
__device__ __forceinline__ SortKey choose_from_few(int listed) {
  const Filters& filters = storage().filters;
  sort_short_list(storage().list, listed);
  note_cut<T>(storage().sorted[min(listed, filters.top_k) - 1]);
  if (filters.top_k == 1 || warp_index() != 0) return storage().sorted[0];
  const int count = min(listed, filters.top_k);
  const RunningSums sums(count, softmax());
  Mass mass = sums.total();
  if (filters.has_top_p) {
    const Mass needed = nucleus_mass(mass);
    if (filters.rule != SampleRule::kMinPFirst) mass = sums.up_to(above_min_p().last, count);
    if (needed < mass) {
      const Found end = sums.find(needed);
      note_cut<T>(end.sort_key);
      mass = needed + end.excess;
    }
  }
  return sums.find(fraction_of(mass, filters.draw)).sort_key;
}

// Each stage looks for one sort key. The last three share one search.
enum class Stage {
  kTopK,       // The k-th best candidate.
  kSpeculate,  // The token, if it is the same wherever the nucleus ends. It mostly is, which saves a pass.
  kTopP,       // The end of the nucleus.
  kDraw,       // The token.
};

struct Step {
  Stage stage;
  Mass target;  // 0 until the stage's search has been started.
};

__device__ __forceinline__ Step draw_from(Mass mass) {
  return {Stage::kDraw, fraction_of(mass, storage().filters.draw)};
}

// Whether top_k makes it likely that the members of a stage's window fit in the list.
__device__ __forceinline__ bool worth_gathering(Members members, Stage stage) {
  const int32_t k = storage().filters.top_k;
  if (members.listed != 0 || k == 0) return false;
  if (stage != Stage::kTopK) return k <= kListCapacity;
  if (k > kMaxDirectTopK) return storage().candidates.fit_in_list;
  return k <= segment_count() && !members.window.is_one_value();
}

__device__ __forceinline__ Search search_by_count(Members top_k_candidates) {
  // In a shuffled row about ln(tiles) logits a tile are above the worst tile's best.
  const bool near_top = storage().filters.top_k / 4 <= storage().slice.last_tile_of_row;
  return {top_k_candidates, MassFunction::counting(), near_top ? storage().stats.worst_tile_best : -kInfinity};
}

__device__ __forceinline__ Search search_by_mass(Members kept) {
  return {kept, softmax(), storage().stats.best - storage().filters.search_depth};
}

template <class T>
__device__ __forceinline__ Step first_step_by_mass() {
  const Storage& shared = storage();
  const Members& members = shared.search.members;
  Mass mass = total_mass();
  if (!shared.filters.has_top_p) return draw_from(mass);
  const Mass needed = nucleus_mass(mass);
  if (shared.filters.rule != SampleRule::kMinPFirst && above_min_p().last < members.window.last) {
    mass = sum_row_mass<T>(above_min_p(), softmax());
  }
  if (needed >= mass) return draw_from(mass);
  if constexpr (kIsAdjusted<T>) {
    if (adjusted_storage().needs_distribution) return {Stage::kTopP, needed};
  }
  const bool speculates = members.listed == 0 && !members.window.is_one_value();
  return {speculates ? Stage::kSpeculate : Stage::kTopP, needed};
}

// The stages share one loop so that the code of a search is there only once.
template <class T>
__device__ __forceinline__ SortKey choose_from(Window window) {
  const Filters& filters = storage().filters;
  const Members& searched = storage().search.members;
  Members kept = {window, 0};
  Step step = {filters.top_k != 0 ? Stage::kTopK : Stage::kTopP, 0};
#pragma unroll 1
  for (;;) {
    if (step.target == 0) {
      const bool counts = step.stage == Stage::kTopK;
      if (worth_gathering(kept, step.stage)) {
        kept = gather_row<T>(kept.window);
        if (kept.listed != 0 && kept.listed <= kShortlistCapacity) return choose_from_few<T>(kept.listed);
      }
      start_search<T>(counts ? search_by_count(kept) : search_by_mass(kept));
      step = counts ? Step{Stage::kTopK, min_of<Mass>(filters.top_k, total_count())} : first_step_by_mass<T>();
    }
    const Found found = find<T>(step.stage == Stage::kSpeculate ? fraction_of(step.target, filters.draw) : step.target);
    kept = {searched.window.up_to(found.sort_key), searched.listed};
    switch (step.stage) {
      case Stage::kTopK:
        note_cut<T>(found.sort_key);
        if (filters.top_k == 1) return found.sort_key;
        step = {Stage::kTopP, 0};
        break;
      case Stage::kSpeculate:
        if (found.excess >= fraction_of(max_mass_at(step.target), filters.draw)) return found.sort_key;
        keep_speculation(found, fraction_of(step.target, filters.draw));
        step.stage = Stage::kTopP;
        break;
      case Stage::kTopP: {
        note_cut<T>(found.sort_key);
        step = draw_from(step.target + found.excess);
        // The draw has moved by less than one weight, so it is usually the speculative one or the next.
        const SpeculativeDraw& speculation = storage().speculation;
        if (step.target <= speculation.through) return speculation.sort_key;
        if (speculation.next != UINT64_MAX && step.target <= speculation.through + mass_at(speculation.next))
          return speculation.next;
        break;
      }
      case Stage::kDraw: return found.sort_key;
    }
  }
}

// A sort key that the k best logits do not come after. It may copy them as candidates.
template <class T>
__device__ __noinline__ SortKey bound_top_k() {
  Storage& shared = storage();
  if (shared.filters.sums_whole_row()) {
    const Mass mass = sum_row_mass<T>(all_candidates(), softmax());
    if (threadIdx.x == 0) shared.row_mass = mass;
  }
  const int32_t k = shared.filters.top_k;
  const Maxima segments = segment_maxima(Cluster::current(), true);
  if (worth_copying_candidates()) return copy_candidates<T>(top_k_candidates(), estimate_bound<T>(segments));
  return k <= segment_count() ? segment_bound(segments, k, k + k / 8) : UINT64_MAX;  // Their maxima are k logits.
}

// The general search, for a row with candidates. Inlined beside the quick ones, it would spill registers.
template <class T>
__device__ __noinline__ SortKey choose() {
  __syncthreads();
  const SortKey bound = storage().filters.top_k != 0 ? bound_top_k<T>() : UINT64_MAX;
  return choose_from<T>(top_k_candidates().up_to(bound));
}

// In the adjusted kernel, after `choose` and a barrier: what the filters keep, if it needs the distribution.
__device__ __forceinline__ Window kept_window() { return above_min_p().up_to(adjusted_storage().kept_end); }

// Always a token, even if another stream has changed the row.
__device__ __forceinline__ int32_t token_at(SortKey sort_key, int32_t vocabulary) {
  return static_cast<int32_t>(min(position_at(sort_key) - storage().slice.first_position, vocabulary - 1U));
}

}  // namespace sparsemla::gpu::sampling
